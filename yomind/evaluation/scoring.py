"""Score a file of captions against references, joined by id."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from dataset_scripts.caption_reader import CaptionFile, CaptionSource, read_caption_file
from dataset_scripts.captions import match_names
from dataset_scripts.messages import format_truncated_list
from yomind.core.statistics import RESAMPLES, Estimate
from yomind.evaluation.comparison import Comparison
from yomind.evaluation.metrics import ALL_METRICS, choose_metrics

logger = logging.getLogger(__name__)

# (subject, the references' id for the stimulus) -> caption
JoinedCaptions = dict[tuple[str, str], str]


def score(
    predictions: CaptionSource,
    references: CaptionSource,
    against: CaptionSource | None = None,
    *,
    metrics: str | Sequence[str] = ALL_METRICS,
    subset: bool = False,
    resamples: int = RESAMPLES,
    seed: int = 0,
    time_limit: float | None = None,
) -> dict[str, Any]:
    """Score captions against references. Each input is a file's path, or its content as Python objects.

    Args:
        predictions: predictions.jsonl, COCO results, BrainHub's {id: caption}, or a table.
        references: COCO annotations, BrainHub's {id: [captions]}, JSON Lines, or a table.
        against: Another system's predictions, for a paired test.
        metrics: all, fast (BLEU, ROUGE-L and CIDEr), bleu, or any of bleu1 to bleu4, rouge_l, cider, meteor_java,
            meteor_nltk and spice.
        subset: Allow references that have no prediction.
        resamples: The number of resamples for intervals and p-values.
        seed: The seed of the resamples.
        time_limit: The seconds allowed for each METEOR and for SPICE. By default 300, plus 0.25 per caption.

    Returns:
        Each metric ×100 under its name (the mean over subjects) and, keyed by metric, `interval` (95%; None for one
        stimulus) and `skipped` (what to install). With `against`, also that system's scores as `against`, and the
        paired `p_value`. If the file names subjects, `subjects` has the same for each. `stimuli` counts the scored
        stimuli, and `reference_stimuli` those that have references.
    """
    metrics = choose_metrics(metrics)
    reference_file = read_caption_file(references, "references")
    texts: dict[str, list[str]] = {}
    for _, stimulus, caption in reference_file.entries:
        texts.setdefault(stimulus, []).append(caption)

    file = read_caption_file(predictions, "predictions", is_predictions=True)
    candidate = _join_predictions(file, reference_file, texts)
    _require_complete(candidate, file, reference_file, texts, subset)
    rows = sorted(candidate)
    captions = {"predictions": [candidate[row] for row in rows]}
    if against is not None:
        baseline_file = read_caption_file(against, "other predictions", is_predictions=True)
        baseline = _align_rows(
            _join_predictions(baseline_file, reference_file, texts), candidate, baseline_file.name, file.name
        )
        captions["against"] = [baseline[row] for row in rows]

    subjects, stimuli = zip(*rows)
    summary = Comparison(
        subjects, stimuli, captions, texts, metrics, resamples=resamples, seed=seed, time_limit=time_limit
    ).summary()
    systems = summary["systems"].values()
    result = _flatten_estimates(*(system["mean"] for system in systems))
    if subjects[0]:
        result["subjects"] = {
            subject: _flatten_estimates(*(system["subjects"][subject] for system in systems))
            for subject in dict.fromkeys(subjects)
        }
    return result | {"stimuli": summary["stimuli"], "reference_stimuli": len(texts), "skipped": summary["skipped"]}


def _flatten_estimates(
    candidate: Mapping[str, Estimate], baseline: Mapping[str, Estimate] | None = None
) -> dict[str, Any]:
    result: dict[str, Any] = {metric: estimate["value"] for metric, estimate in candidate.items()}
    result["interval"] = {metric: [estimate["low"], estimate["high"]] for metric, estimate in candidate.items()}
    if baseline is not None:
        result["against"] = {metric: estimate["value"] for metric, estimate in baseline.items()}
        result["p_value"] = {metric: estimate["p_value"] for metric, estimate in baseline.items()}
    return result


def _join_predictions(file: CaptionFile, reference_file: CaptionFile, texts: Mapping[str, list[str]]) -> JoinedCaptions:
    """Give each prediction the references' id, and refuse unknown and duplicate ones."""
    names = list(dict.fromkeys(entry.stimulus for entry in file.entries))
    counts = Counter(reference_file.image_ids.values())  # beside file names, ids need not be unique
    by_image_id = {
        image_id: key for key, image_id in reference_file.image_ids.items() if key in texts and counts[image_id] == 1
    }
    by_key = {key: key for key in texts}
    matched_ids = {}
    for name in names:
        image_id = file.image_ids.get(name, name)
        candidates = [by_key.get(name), by_image_id.get(image_id), by_key.get(image_id)]
        if file.image_ids.get(name) == name:
            candidates.insert(0, by_image_id.get(name))
        if key := next(filter(None, candidates), None):
            matched_ids[name] = key
    coco_ids = {name: int(image_id) for name, image_id in file.image_ids.items() if image_id.isdecimal()}
    matched_ids |= match_names(texts, [name for name in names if name not in matched_ids], coco_ids)
    if empty := sorted((set(names) - set(matched_ids)) & set(reference_file.uncaptioned)):
        raise ValueError(
            f"{reference_file.name}: the references of {format_truncated_list(empty)} should be text, but are "
            "all empty. Fill them in, and pass the predictions before the references."
        )
    if unknown := [name for name in names if name not in matched_ids]:
        raise ValueError(
            f"{len(unknown)} of {len(names)} ids in {file.name} are missing from {reference_file.name}: "
            f"{format_truncated_list(unknown)}. The references' ids look like {next(iter(texts))!r}."
        )
    if len({bool(entry.subject) for entry in file.entries}) > 1:
        raise ValueError(f"Only some rows of {file.name} name a subject. Name one in every row, or in none.")
    rows = [(entry.subject, matched_ids[entry.stimulus]) for entry in file.entries]
    if repeated := [row for row, count in Counter(rows).items() if count > 1]:
        raise ValueError(
            f"Duplicate ids in {file.name}: {_format_rows(repeated)}. Give one caption per subject and stimulus, and "
            "pass the predictions before the references."
        )
    return {row: entry.caption for row, entry in zip(rows, file.entries)}


def _require_complete(
    joined: JoinedCaptions, file: CaptionFile, reference_file: CaptionFile, texts: Mapping[str, list[str]], subset: bool
) -> None:
    """Refuse predictions with gaps: a system that omits difficult stimuli would score higher."""
    predicted = dict.fromkeys(stimulus for _, stimulus in joined)
    for subject, count in Counter(subject for subject, _ in joined).items():
        if count < len(texts) and not subset:
            missing = [(subject, stimulus) for stimulus in texts if (subject, stimulus) not in joined]
            raise ValueError(
                f"{len(missing)} of {len(texts)} ids are missing from {file.name}: {_format_rows(missing)}. Add their "
                "captions. If the references cover more than the test set, set subset=True."
            )
    if len(predicted) < len(texts):
        logger.info(
            "Scoring the %d predicted stimuli of the %d in %s.", len(predicted), len(texts), reference_file.name
        )


def _align_rows(
    baseline: JoinedCaptions, candidate: JoinedCaptions, baseline_name: str, candidate_name: str
) -> JoinedCaptions:
    """Return `baseline` under the keys of `candidate`. If each file has one subject, its name does not matter."""
    subjects = [{subject for subject, _ in joined} for joined in (candidate, baseline)]
    if len(subjects[0]) == len(subjects[1]) == 1:
        [subject] = subjects[0]
        baseline = {(subject, stimulus): caption for (_, stimulus), caption in baseline.items()}
    for name, present, expected in ((baseline_name, baseline, candidate), (candidate_name, candidate, baseline)):
        if missing := [row for row in expected if row not in present]:
            raise ValueError(
                f"A paired test needs the same subjects and stimuli in both files, but {len(missing)} ids are "
                f"missing from {name}: {_format_rows(missing)}."
            )
    return baseline


def _format_rows(rows: Sequence[tuple[str, str]]) -> str:
    return format_truncated_list([f"{subject}: {stimulus}" if subject else stimulus for subject, stimulus in rows])
