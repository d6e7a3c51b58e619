"""`cross_validate_model`: train a model per fold, and score the held-out captions of all folds together."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from dataset_scripts.caption_reader import CaptionSource
from dataset_scripts.outputs import OutputKind, open_output
from dataset_scripts.store import PreparedDataset
from yomind.core.reporting import ORIGIN_LABELS
from yomind.core.statistics import RESAMPLES, check_resampling
from yomind.cross_validation.folds import GROUP_COLUMNS, build_folds, count_trials, load_source
from yomind.evaluation.caption_files import write_predictions
from yomind.evaluation.errors import ErrorLog
from yomind.evaluation.metrics_file import METRICS_FILE, REPORT_FILE, CrossValidation, MetricsFile
from yomind.evaluation.references import choose_references
from yomind.evaluation.run import PREDICTIONS
from yomind.evaluation.slow_metrics import select_slow_metrics
from yomind.trained_models.recipe import SettingValue

logger = logging.getLogger(__name__)

MAX_FOLD_COUNT = 1000
UNSUPPORTED_OVERRIDES = ("output_dir", "push_to_hub", "resume_from_checkpoint", "save_total_limit")


def cross_validate_model(
    data: str | Path,
    output_directory: str | Path,
    *,
    group_by: Literal["run", "session", "stimulus"] = "run",
    fold_count: int = 4,
    preset: str = "default",
    references: CaptionSource | None = None,
    single_trials: bool = True,
    controls: bool = True,
    metrics: str | Sequence[str] | None = None,
    resamples: int = RESAMPLES,
    seed: int = 0,
    overwrite: bool = False,
    **overrides: SettingValue | CaptionSource,
) -> MetricsFile:
    """Write the files of `evaluate` for the held-out trials of all folds, and return the content of `metrics.json`.

    The dataset's own splits are ignored. Repeating an interrupted call resumes it. No model is kept.

    Args:
        data: A prepared dataset's directory or Hub id.
        output_directory: The directory for the predictions, metrics.json, report.html and the confusion matrix.
        group_by: What is held out as a whole. Consecutive runs or sessions form a fold.
        fold_count: The number of folds. The number of runs gives leave-one-run-out.
        preset: The training settings to start from, as for `train`.
        references: Captions to score against: a file, dict or DataFrame. By default the dataset's, or else the targets.
        single_trials: Also decode each trial alone, not only the mean of a stimulus's repeats.
        controls: Also compute the controls, which are fitted again in each fold.
        metrics: fast, all, or any of clip, meteor_java, meteor_nltk and spice, as for `evaluate`.
        resamples: The number of resamples for intervals and p-values, and of label permutations.
        seed: The seed of the trainings, the shuffled control and the resamples. The folds do not depend on it.
        overwrite: Replace an earlier cross-validation in the output directory.
        overrides: Any other option of `train`, applied to every fold.

    Raises:
        IncompleteEvaluationError: a control or metric failed
    """
    if group_by not in GROUP_COLUMNS:
        raise ValueError(f"group_by is {group_by!r}; expected one of {', '.join(GROUP_COLUMNS)}.")
    if not isinstance(fold_count, int) or not 2 <= fold_count <= MAX_FOLD_COUNT:
        raise ValueError(f"fold_count is {fold_count!r}; expected an integer from 2 to {MAX_FOLD_COUNT:,}.")
    if unsupported := [key for key in UNSUPPORTED_OVERRIDES if key in overrides]:
        raise ValueError(f"Cross-validation keeps no model, so it takes no {unsupported[0]}. Use `train` for a model.")
    check_resampling(resamples, seed)
    slow_metrics, dataset = select_slow_metrics(metrics), PreparedDataset(data)

    from yomind.cross_validation import confusion, pooling
    from yomind.cross_validation.trainings import FoldRunner
    from yomind.evaluation.results import Evaluation
    from yomind.training.model_output import select_relevant_settings
    from yomind.training.recipe import resolve_settings

    recipe = resolve_settings(preset, overrides).recipe
    dataset = dataset.select_tasks(recipe.task)
    source = load_source(dataset, recipe.subjects)
    selected = choose_references(dataset, source.concatenate_trials().stimulus.tolist(), references, recipe.targets)
    folds = build_folds(dataset, source, selected.texts, group_by, fold_count)
    has_repeats = any(fold.table.query("split == 'test'").duplicated(["subject", "stimulus"]).any() for fold in folds)
    condition_names = list(PREDICTIONS) if single_trials and has_repeats else ["averaged"]
    runner = FoldRunner(preset, overrides, selected, condition_names, controls, seed)
    summary: CrossValidation = {
        "group_by": group_by,
        "preset": preset,
        "overrides": select_relevant_settings(overrides),
        "seed": seed,
        "folds": list(map(count_trials, folds)),
    }

    patterns = (METRICS_FILE, REPORT_FILE, *PREDICTIONS.values(), *confusion.CONFUSION_FILES)
    kind = OutputKind("cross-validation", patterns, '"cross_validation"')
    with open_output(output_directory, kind, overwrite, runner.identify_folds(folds)) as output:
        errors, parts = ErrorLog(), []
        for index, fold in enumerate(folds):
            counts = ", ".join(f"{count:,} {split}" for split, count in summary["folds"][index].items())
            logger.info("Fold %d of %d. Trials: %s.", index + 1, fold_count, counts)
            parts.append(runner.complete_fold(output, index, fold, errors))
        pooled = pooling.pool_results(parts)
        pooled.header |= {"model": f"{preset}, trained per fold", "cross_validation": summary}
        predictions = pooled.conditions["averaged"]
        texts = {stimulus: selected.texts[stimulus] for stimulus in predictions.stimuli}
        evaluation = Evaluation(dataset, pooled, texts, errors, resamples=resamples, seed=seed)
        if "accuracy" in evaluation.comparisons["averaged"].scores["model"].statistics:
            pooling.add_category_results(summary, folds, predictions, errors, resamples, seed)
        evaluation.add_slow_metrics(slow_metrics)
        with output.publish() as staging_directory:
            for name in condition_names:
                write_predictions(staging_directory / PREDICTIONS[name], pooling.iterate_records(parts, name))
            figure = None
            if "confusion_matrix" in summary:
                title = f"{fold_count} folds by {group_by}, {ORIGIN_LABELS[dataset.origin]}"
                confusion.write_confusion_matrix(staging_directory, summary["confusion_matrix"], title)
                figure = staging_directory / confusion.PNG_FILE
            result = evaluation.write_results(staging_directory, confusion_figure=figure)
        errors.raise_failures(f"The predictions and the other scores are in {output_directory}.")
    return result
