"""`compute_brain_maps`: where in the brain a word or sentence is carried."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from dataset_scripts.messages import require_size
from dataset_scripts.outputs import open_output
from dataset_scripts.records import SPLITS
from dataset_scripts.store import PreparedDataset
from yomind.brain_maps.patterns import (
    DEFAULT_PERMUTATION_COUNT,
    MAX_UNIT_COUNT,
    SIGNIFICANCE_LEVEL,
    Patterns,
    center_groups,
    compute_patterns,
)
from yomind.brain_maps.records import BrainMap, BrainMaps, build_map_name
from yomind.brain_maps.report import BRAIN_MAPS_OUTPUT, describe_result, write_results
from yomind.core.reporting import get_display_name

if TYPE_CHECKING:
    from yomind.brain_maps.scores import ScoredTrials

logger = logging.getLogger(__name__)
MAX_TEXT_COUNT, MAX_PERMUTATION_COUNT = 99, 1_000_000
MAX_MAP_VALUES = 10**9 // MAX_UNIT_COUNT  # texts times voxels, for which the test needs 4 GB
TOP_STIMULUS_COUNT = 3


def compute_brain_maps(
    model: str | Path,
    data: str | Path,
    texts: Sequence[str],
    output_directory: str | Path | None = None,
    *,
    subjects: Sequence[str] | None = None,
    task: str | None = None,
    permutation_count: int = DEFAULT_PERMUTATION_COUNT,
    descriptions: str | Path | None = None,
    clip: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> BrainMaps:
    """Map the voxels that carry each text, as activation patterns with corrected p-values.

    Args:
        model: A model's directory or Hub id.
        data: A prepared dataset's directory or Hub id. The trials of all its splits are used.
        texts: The words or sentences to map. They need not occur in any caption.
        output_directory: The directory for the maps, figures, tables and `report.html`. Without it, nothing is written.
        subjects: The subjects to map; by default all that the model and the dataset share.
        task: The task to map, if the dataset has several; by default the one that the model was trained on.
        permutation_count: The number of random sign flips in the test.
        descriptions: The texts that the model was aligned to, if that file has moved.
        clip: The CLIP used in training, for a model without its `recipe.json`.
        seed: The seed of the sign flips.
        overwrite: Replace earlier results in the output directory.
    """
    texts = [texts] if isinstance(texts, str) else list(texts)
    _validate_options(texts, permutation_count, seed)
    opened = nullcontext() if output_directory is None else open_output(output_directory, BRAIN_MAPS_OUTPUT, overwrite)
    with opened as output:
        from yomind.brain_maps.scores import score_trials
        from yomind.trained_models.loading import load_trained_model
        from yomind.trained_models.provenance import require_unseen
        from yomind.trained_models.voxel_checks import require_same_voxels

        dataset, trained = PreparedDataset(data), load_trained_model(model)
        dataset, clip = trained.select_tasks(dataset, task), trained.get_clip_name(clip)
        task = (task and dataset.test_task) or dataset.training_task  # None if the dataset has one task
        splits = [name for name in SPLITS if task == (dataset.test_task if name == "test" else dataset.training_task)]
        shared = [subject for subject in dataset.subjects if subject in trained.model.config.subject_names]
        subjects = list(dict.fromkeys(subjects or shared or dataset.subjects))
        for subject in subjects:
            require_same_voxels(trained.model, dataset, subject)
            _require_mappable(dataset, subject, splits, len(texts))
            if "test" in splits and len(dataset.trials(subject, "test")):
                require_unseen(trained.model, dataset, subject)

        maps, rows = {}, []
        for subject in tqdm(subjects, desc="Brain maps", unit="subject"):
            trials = score_trials(trained, dataset, subject, splits, texts, clip, descriptions)
            patterns = compute_patterns(
                trials.fmri, trials.decoded_scores, trials.true_scores, trials.runs, permutation_count, seed
            )
            voxels = dataset.voxels(subject)
            for index, text in enumerate(texts):
                maps[subject, text] = brain_map = BrainMap(
                    subject, text, build_map_name(index, text), voxels, patterns.values[index], patterns.p_values[index]
                )
                rows.append(_summarize_map(brain_map, index, trials, patterns))
        summary = pd.DataFrame(rows)
        regions = pd.concat([brain_map.summarize_regions() for brain_map in maps.values()], ignore_index=True)
        result = BrainMaps(maps, summary, regions, describe_result(summary, dataset.origin))
        logger.info("%s", result.verdict)
        if output is not None:
            settings = {
                "model": get_display_name(trained.name),
                "data": get_display_name(dataset.name),
                "credit": dataset.credit,
                "texts": texts,
                "task": task,
                "permutation_count": permutation_count,
                "seed": seed,
            }
            with output.publish() as directory:
                write_results(directory, result, dataset.origin, settings)
            logger.info("Wrote the maps and report.html to %s.", output_directory)
        return result


def _validate_options(texts: Sequence[str], permutation_count: int, seed: int) -> None:
    if not 1 <= len(texts) <= MAX_TEXT_COUNT:
        raise ValueError(f"texts has {len(texts):,} items; expected 1 to {MAX_TEXT_COUNT}.")
    for index, text in enumerate(texts):
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"texts[{index}] is {text!r}; expected a word or a sentence.")
        if text in texts[:index]:
            raise ValueError(f"texts has {text!r} twice; pass each text once.")
    minimum = round(len(texts) / SIGNIFICANCE_LEVEL)
    if not minimum <= permutation_count <= MAX_PERMUTATION_COUNT:
        raise ValueError(
            f"permutation_count is {permutation_count:,}; expected {minimum:,} to {MAX_PERMUTATION_COUNT:,}. "
            f"With fewer, no corrected p-value can be below {SIGNIFICANCE_LEVEL}."
        )
    if seed < 0:
        raise ValueError(f"seed is {seed}; it must be 0 or more.")


def _require_mappable(data: PreparedDataset, subject: str, splits: Sequence[str], text_count: int) -> None:
    if subject == ".." or Path(subject).name != subject:
        raise ValueError(f"The subject name {subject!r} cannot name a directory. Rename it and prepare the data again.")
    if not any(len(data.trials(subject, split)) for split in splits):
        raise ValueError(f"{subject} has no trials of this task in {data.name}. Pass other subjects, or another task.")
    value_count = text_count * len(data.voxels(subject).regions)
    require_size(subject, value_count, MAX_MAP_VALUES, "map values (texts times voxels)", "Pass fewer texts.")


def _summarize_map(brain_map: BrainMap, index: int, trials: "ScoredTrials", patterns: Patterns) -> dict[str, object]:
    """Return the summary's row for the text at `index`."""
    test_runs = [run[trials.is_test[run]] for run in trials.runs if trials.is_test[run].any()]
    true_scores = trials.true_scores[:, index]
    test_scores = (center_groups(scores, test_runs) for scores in (trials.decoded_scores[:, index], true_scores))
    top_stimuli = pd.Series(true_scores).groupby(np.array(trials.stimuli)).first().nlargest(TOP_STIMULUS_COUNT)
    return {
        "subject": brain_map.subject,
        "text": brain_map.text,
        "name": brain_map.name,
        "trial_count": len(true_scores),
        "segment_count": patterns.unit_counts[index],
        "voxel_count": len(brain_map.pattern),
        "significant_voxel_count": np.count_nonzero(brain_map.is_significant),
        "min_p_value": brain_map.p_values.min(),
        "min_attainable_p_value": patterns.min_p_values[index],
        "test_correlation": _correlate(*test_scores),
        "stimulus_map_correlation": _correlate(brain_map.pattern, patterns.stimulus_values[index]),
        "top_stimuli": ", ".join(top_stimuli.index),
    }


def _correlate(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's correlation, or NaN if either array is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else np.nan
