"""`evaluate`: caption the test split, and score it beside controls.

The essential parts run before the slow, optional ones, and each is saved before the next starts.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dataset_scripts.caption_reader import CaptionSource
from dataset_scripts.outputs import Output, OutputKind, hash_content, hash_json, open_output
from dataset_scripts.store import PreparedDataset, Trials
from yomind.core.statistics import RESAMPLES, check_resampling
from yomind.evaluation.caption_files import write_brainhub, write_predictions
from yomind.evaluation.errors import ErrorLog
from yomind.evaluation.metrics_file import METRICS_FILE, REPORT_FILE, TASKS_DIRECTORY, MetricsFile, get_task_directory
from yomind.evaluation.references import ReferenceSelection, choose_references
from yomind.evaluation.slow_metrics import select_slow_metrics
from yomind.semantics.texts import resolve_text_file
from yomind.trained_models.card import save_test_scores
from yomind.trained_models.record import RECIPE_FILE, ScoreTable

if TYPE_CHECKING:
    from yomind.core.trials import CorrectedTrials
    from yomind.evaluation.predictions import Predictions
    from yomind.evaluation.results import Evaluation
    from yomind.trained_models.loading import TrainedModel

PREDICTIONS = {"averaged": "predictions.jsonl", "single": "predictions_single.jsonl"}
BRAINHUB_DIRECTORY = "brainhub"
HASH_BATCH_TRIALS = 256
TASK_FILES = (METRICS_FILE, REPORT_FILE, *PREDICTIONS.values(), f"{BRAINHUB_DIRECTORY}/*.json")
EVALUATION = OutputKind(
    "evaluation", (*TASK_FILES, *(f"{TASKS_DIRECTORY}/*/{pattern}" for pattern in TASK_FILES)), '"conditions"'
)


class _Task(NamedTuple):
    """One task's part of an evaluation. A dataset that states no tasks has one."""

    data: PreparedDataset
    tests: "list[CorrectedTrials]"
    references: ReferenceSelection
    directory: str  # relative to the output directory
    errors: ErrorLog


def evaluate(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    references: CaptionSource | None = None,
    subjects: Sequence[str] | None = None,
    single_trials: bool = True,
    controls: bool = True,
    metrics: str | Sequence[str] | None = None,
    brainhub: bool | str | Path = False,
    update_card: bool = False,
    resamples: int = RESAMPLES,
    seed: int = 0,
    overwrite: bool = False,
) -> MetricsFile:
    """Write predictions, `metrics.json` and `report.html` to `out`, and return the content of `metrics.json`.

    Each further task of the dataset is scored apart, in `out/tasks`.

    Args:
        model: A model directory or Hub id.
        data: A prepared dataset's directory or Hub id.
        out: The directory for the predictions, metrics.json and report.html.
        references: Captions to score against: a file, dict or DataFrame. By default the dataset's, or else the
            model's targets.
        subjects: The subjects to evaluate. By default, all that both the model and the dataset have.
        single_trials: Also decode each trial alone, not only the mean of a stimulus's repeats.
        controls: Also compute the controls, and the measures that need the training split.
        metrics: fast, all, or any of clip, meteor_java, meteor_nltk and spice. BLEU, ROUGE-L and CIDEr are always
            computed. The default adds clip and, for averaged repeats, both METEORs.
        brainhub: Also write BrainHub's format. Pass BrainHub's references file to get its numbering.
        update_card: Write the scores to the model directory's recipe.json and card.
        resamples: The number of resamples for intervals and p-values.
        seed: The seed of the shuffled control and the resamples.
        overwrite: Replace an earlier evaluation in the output directory.

    Raises:
        IncompleteEvaluationError: a control or metric failed
    """
    from yomind.evaluation.held_out import compute_held_out_results
    from yomind.evaluation.results import Evaluation
    from yomind.trained_models.loading import load_trained_model

    slow_metrics = select_slow_metrics(metrics)
    check_resampling(resamples, seed)
    if not isinstance(brainhub, bool) and not Path(brainhub).is_file():
        raise FileNotFoundError(f"brainhub must be True or BrainHub's references file, but {brainhub} does not exist.")
    dataset, trained = PreparedDataset(data), load_trained_model(model)
    if update_card and not (Path(model).is_dir() and trained.training_record):
        raise ValueError(f"update_card needs a local model directory with a {RECIPE_FILE}, which {model} is not.")
    tasks = _load_tasks(trained, dataset, subjects, resolve_text_file(references))
    # The inputs are identified by content, so that only the same evaluation replaces its unfinished output.
    inputs = {
        "model": [hash_content(path) for path in sorted(trained.directory.glob("*.safetensors"))],
        "data": _hash_betas([test.trials for task in tasks for test in task.tests]),
        "references": hash_json([task.references.texts for task in tasks]),
    }

    with open_output(out, EVALUATION, overwrite, inputs) as output:
        evaluations = []
        for task in tasks:
            conditions = _write_captions(output, trained, task, single_trials, brainhub)
            held_out = compute_held_out_results(
                trained, task.data, conditions, task.references, task.errors, controls, seed
            )
            evaluations.append(
                Evaluation(task.data, held_out, task.references.texts, task.errors, resamples=resamples, seed=seed)
            )
        result = _publish_results(output, tasks, evaluations)
        if slow_metrics.has_clip_metrics or slow_metrics.text_metrics:
            for evaluation in evaluations:
                evaluation.add_slow_metrics(slow_metrics)
            result = _publish_results(output, tasks, evaluations)
        # Raised inside the block, so that the output stays unfinished and the command can be repeated.
        for task in tasks:
            task.errors.raise_failures(f"The predictions and the other scores are in {out}.")
    if update_card:
        save_test_scores(trained.directory, _build_score_table(result))
    return result


def _load_tasks(
    trained: "TrainedModel", dataset: PreparedDataset, subjects: Sequence[str] | None, references: str | Path | None
) -> list[_Task]:
    """Return each task that has test trials of the evaluated subjects, starting with the model's own."""
    names = subjects or [name for name in dataset.subjects if name in trained.model.config.subject_names]
    first = trained.select_tasks(dataset)
    others = (trained.select_tasks(dataset, task) for task in dataset.list_tasks("test") if task != first.test_task)
    views = [first, *others] if first.test_task else [first]
    views = [view for view in views if any(view.trials(name, "test") for name in set(names) & set(dataset.subjects))]
    tasks = []
    for index, view in enumerate(views or [first]):  # without test trials, `load_test_trials` raises the error
        tests = trained.load_test_trials(view, subjects)
        stimuli = [stimulus for test in tests for stimulus in test.trials.stimulus]
        targets = None
        if references is None and not any(view.captions(stimuli)):
            targets = trained.get_text_file([test.subject for test in tests], "targets", parameter="references")
        directory = get_task_directory(index, str(view.test_task)) if index else ""
        tasks.append(_Task(view, tests, choose_references(view, stimuli, references, targets), directory, ErrorLog()))
    return tasks


def _write_captions(
    output: Output, trained: "TrainedModel", task: _Task, single_trials: bool, brainhub: bool | str | Path
) -> "dict[str, Predictions]":
    """Decode and publish the captions of each condition, and return them by condition."""
    from yomind.evaluation.predictions import predict_test_split

    conditions = {}
    has_repeats = any(len(set(test.trials.stimulus)) < len(test.trials) for test in task.tests)
    for name in PREDICTIONS if single_trials and has_repeats else ["averaged"]:
        conditions[name] = predict_test_split(trained, task.tests, single=name == "single")
        with output.publish() as staging_directory:
            write_predictions(staging_directory / task.directory / PREDICTIONS[name], conditions[name].records())
    if brainhub:
        with task.errors.capture_errors("brainhub"), output.publish() as staging_directory:
            numbering = None if isinstance(brainhub, bool) or task.directory else brainhub
            directory = staging_directory / task.directory / BRAINHUB_DIRECTORY
            write_brainhub(directory, conditions["averaged"].records(), task.references.texts, numbering)
    return conditions


def _publish_results(output: Output, tasks: Sequence[_Task], evaluations: "Sequence[Evaluation]") -> MetricsFile:
    with output.publish() as staging_directory:
        other_tasks = {
            str(task.data.test_task): evaluation.write_results(staging_directory / task.directory)
            for task, evaluation in zip(tasks[1:], evaluations[1:])
        }
        return evaluations[0].write_results(staging_directory, other_tasks)


def _hash_betas(splits: Sequence[Trials]) -> str:
    digest = hashlib.sha256()
    for trials in splits:
        for start in range(0, len(trials), HASH_BATCH_TRIALS):
            digest.update(trials.fmri[start : start + HASH_BATCH_TRIALS].tobytes())
    return digest.hexdigest()


def _build_score_table(result: MetricsFile) -> ScoreTable:
    if result["not_evidence"]:
        raise ValueError(
            f"update_card was not applied, since the written results are not evidence. {result['not_evidence']}"
        )
    averaged = result["conditions"]["averaged"]
    scores = {
        system: {metric: estimate["value"] for metric, estimate in estimates["mean"].items()}
        for system, estimates in averaged["systems"].items()
    }
    return ScoreTable(dataset=result["dataset"], origin=result["origin"], captions=averaged["captions"], scores=scores)
