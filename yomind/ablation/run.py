"""`ablate`: train each row of a table at several seeds, and compare the rows on the test split."""

import logging
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dataset_scripts.caption_reader import CaptionSource
from dataset_scripts.outputs import open_output
from dataset_scripts.store import PreparedDataset
from yomind.core.reporting import get_display_name
from yomind.semantics.texts import resolve_text_file
from yomind.trained_models.recipe import TEXT_KEYS

if TYPE_CHECKING:
    from yomind.ablation.results import AblationResult

logger = logging.getLogger(__name__)

SEEDS = (0, 1, 2)
METRICS = ("fast", "meteor_java", "meteor_nltk")
UNSUPPORTED_OVERRIDES = {
    "seed": "Pass seeds.",
    "push_to_hub": "Set keep_models, and upload the model that you select.",
    "resume_from_checkpoint": "Repeating the call resumes it.",
}


def ablate(
    table: str,
    data: str | Path,
    out: str | Path,
    *,
    preset: str = "default",
    seeds: Sequence[int] = SEEDS,
    rows: Sequence[str] | None = None,
    region_sets: Sequence[Sequence[str]] = (),
    description_files: Sequence[str | Path] = (),
    patch_counts: Sequence[int] = (),
    paper_steps: int | None = None,
    references: CaptionSource | None = None,
    metrics: str | Sequence[str] = METRICS,
    keep_models: bool = False,
    overwrite: bool = False,
    **overrides: Any,
) -> "AblationResult":
    """Train each row of one of the paper's ablation tables, and return the content of table.json.

    Calling again resumes, and may add rows or seeds: a finished training is never repeated.

    Args:
        table: One of methods, regions, modalities, descriptions, patches and alignment.
        data: A prepared dataset's directory or Hub id.
        out: The directory for `runs/`, `table.md`, `table.csv` and `table.json`.
        preset: The preset that the rows modify.
        seeds: The seeds at which each row is trained.
        rows: The names of the rows to train; by default all. The others are tested against the first.
        region_sets: For the regions table, the sets of regions to compare, such as `V1,V2`.
        description_files: For the descriptions table, the files to compare.
        patch_counts: For the patches table, the numbers of voxel patches; by default 4, 8 and 16.
        paper_steps: For the alignment table, add a `paper` row that is trained for this many steps.
        references: A caption file to score against, instead of the dataset's captions.
        metrics: The caption metrics; by default all but spice.
        keep_models: Keep each model after its test split is captioned.
        overwrite: Discard the trainings in the output directory, and start again.
        overrides: Any other option of `train`, applied to every row.
    """
    from yomind.ablation import results, tables, trainings
    from yomind.ablation.rows import TABLES, build_rows
    from yomind.evaluation.metrics import choose_metrics, split_names
    from yomind.evaluation.references import choose_references
    from yomind.training.model_output import select_relevant_settings

    metrics, seeds = choose_metrics(["fast", *split_names(metrics)]), list(dict.fromkeys(seeds))
    if unsupported := [key for key in UNSUPPORTED_OVERRIDES if key in overrides]:
        raise ValueError(f"An ablation takes no {unsupported[0]}. {UNSUPPORTED_OVERRIDES[unsupported[0]]}")
    if not seeds or not all(0 <= seed < 2**32 for seed in seeds):
        raise ValueError(f"seeds is {seeds}; expected one or more, each from 0 to {2**32 - 1}.")
    dataset = PreparedDataset(data)
    overrides |= {key: resolve_text_file(overrides[key]) for key in TEXT_KEYS if key in overrides}
    arguments = build_rows(
        table, dataset, preset, overrides, rows, region_sets, description_files, patch_counts, paper_steps
    )
    table_rows = {name: trainings.validate_row(name, values, dataset) for name, values in arguments.items()}
    corpus = next(iter(table_rows.values())).corpus
    stimuli = [name for subject in corpus.subjects for name in corpus.data.trials(subject.name, "test").stimulus]
    if not stimuli:
        raise ValueError(f"{dataset.name} has no test trials for these subjects. Mark some with split = test.")
    selected_references = choose_references(dataset, stimuli, references, corpus.recipe.targets)

    shared = select_relevant_settings({"table": table, "preset": preset} | overrides)
    with open_output(out, tables.ABLATION_OUTPUT, overwrite, extend=True) as output:
        trainings.require_same_settings(output, shared, table_rows)
        # Seeds vary slowest, so that an interrupted ablation has all rows at its first seeds.
        for seed, row in product(seeds, table_rows.values()):
            logger.info("Row %s, seed %d.", row.name, seed)
            trainings.complete_training(output, row, seed, shared, keep_models)
        result: AblationResult = {
            "table": table,
            "title": TABLES[table],
            "dataset": get_display_name(dataset.name),
            "simulated": dataset.simulated,
            "origin": dataset.origin,
            "references": selected_references.source,
            "preset": preset,
            "overrides": select_relevant_settings(overrides),
            "seeds": seeds,
            **results.compare_rows(list(table_rows.values()), Path(out), seeds, selected_references.texts, metrics),
        }
        tables.write_tables(output, result)
    return result
