"""From several systems' captions to one condition of `metrics.json`, whose layout is in `metrics_file`."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from yomind.core.caption_overlap.tokenization import tokenize
from yomind.core.statistics import RESAMPLES, Resampler, to_additive_score
from yomind.evaluation.metrics import ALL_METRICS, References, Scores
from yomind.evaluation.metrics.scores import score_batches
from yomind.evaluation.metrics_file import BinnedScores, Condition, Identification, ScoreBin, SystemScores


def find_copied_captions(
    captions: Mapping[str, Sequence[str]], training_captions: Iterable[str]
) -> dict[str, list[bool]]:
    """Return, by system, whether each caption has the tokens of a training caption."""
    training_tokens = {tuple(tokenize(text)) for text in training_captions} - {()}
    return {system: [tuple(tokenize(text)) in training_tokens for text in texts] for system, texts in captions.items()}


class Comparison:
    """Systems that captioned the same rows. The first system is the one that the others are tested against.

    `subjects`, `stimuli` and each system's captions have an entry per row. A subject may have several rows for a
    stimulus (single trials), and subjects' stimuli may differ. Each subject is scored as a corpus of its own.
    `scores[system]` has an item per row. `units` maps each stimulus to its resampling unit, where stimuli
    are not independent.
    """

    def __init__(
        self,
        subjects: Sequence[str],
        stimuli: Sequence[str],
        captions: Mapping[str, Sequence[str]],
        references: Mapping[str, Sequence[str]],
        metrics: Sequence[str] = ALL_METRICS,
        *,
        resamples: int = RESAMPLES,
        seed: int = 0,
        time_limit: float | None = None,
        units: Mapping[str, int] | None = None,
    ) -> None:
        self._resampler, self._units = Resampler(subjects, stimuli, resamples, seed, units), units
        self._stimuli, self._resamples, self._seed = np.asarray(stimuli), resamples, seed
        self.captions = {system: list(texts) for system, texts in captions.items()}
        for system, texts in self.captions.items():
            if len(texts) != len(stimuli):
                raise ValueError(f"{system} has {len(texts)} captions for {len(stimuli)} rows.")
        if missing := [name for name in stimuli if not len(references.get(name, ()))]:
            raise ValueError(f"{len(set(missing))} stimuli have no reference caption, such as {missing[0]!r}.")

        references_by_stimuli: dict[tuple[str, ...], References] = {}
        self._batches, positions = [], []
        for rows in self._resampler.rows:
            names, indices = np.unique(self._stimuli[rows], return_inverse=True)
            if (key := tuple(names.tolist())) not in references_by_stimuli:
                references_by_stimuli[key] = References([references[name] for name in key])
            for system_index, texts in enumerate(self.captions.values()):
                self._batches.append((references_by_stimuli[key], [texts[row] for row in rows], indices))
                positions.append(system_index * len(stimuli) + rows)
        # Batches are grouped by subject. `_rows` maps each system's rows to the items of their concatenation.
        self._rows = dict(zip(captions, np.argsort(np.concatenate(positions)).reshape(len(captions), -1)))
        self.scores = {system: Scores({}) for system in captions}
        self.add_text_metrics(metrics, time_limit)

    def add_text_metrics(self, metrics: Sequence[str], time_limit: float | None = None) -> None:
        """Score with more of `ALL_METRICS`, so that the slow ones can run after the fast ones are saved."""
        scored = score_batches(self._batches, metrics, time_limit)
        for system, scores in self.scores.items():
            scores.statistics |= {
                name: score.select_items(self._rows[system]) for name, score in scored.statistics.items()
            }
            scores.skipped |= scored.skipped

    def add_metric(self, metric: str, per_row: Mapping[str, ArrayLike]) -> None:
        """Add a metric that is a mean over rows, such as CLIPScore: for each system, (rows,) values ×100."""
        for system, values in per_row.items():
            self.scores[system].statistics[metric] = to_additive_score(values)

    def summary(
        self, training_captions: Iterable[str] | None = None, copied: Mapping[str, Sequence[bool]] | None = None
    ) -> Condition:
        """Return the counts, `systems` and `skipped`.

        With `training_captions`, or the result of `find_copied_captions` for them, each system also has `copied`.
        """
        scores = list(self.scores.values())
        estimates = self._resampler.compute_estimates([system.statistics for system in scores], paired=True)
        systems: dict[str, SystemScores] = {system: {**entry} for system, entry in zip(self.scores, estimates)}
        if training_captions is not None:
            copied = find_copied_captions(self.captions, training_captions)
        for system, mask in (copied or {}).items():
            systems[system]["copied"] = 100 * sum(mask) / len(mask)
        return {
            "stimuli": len(np.unique(self._stimuli)),
            "captions": len(self._stimuli),
            "units": self._resampler.unit_count,
            "resamples": self._resamples,
            "systems": systems,
            "skipped": dict(scores[0].skipped),
        }

    def identification(self, percent_right: ArrayLike, pool: int, chance: float) -> Identification:
        """Summarize each row's accuracy, (rows,) from 0 to 100. `chance` is a percentage."""
        [estimates] = self._resampler.compute_estimates([{"accuracy": percent_right}])
        subjects = {subject: entry["accuracy"] for subject, entry in estimates["subjects"].items()}
        return {"pool": int(pool), "chance": float(chance), "mean": estimates["mean"]["accuracy"], "subjects": subjects}

    def by_bin(self, per_row: ArrayLike, metric: str = "cider", bins: int = 5) -> BinnedScores:
        """Return each system's score in quantile bins of `per_row`, (rows,). Subjects are pooled."""
        values = np.asarray(per_row, float)
        if values.shape != self._stimuli.shape or not np.isfinite(values).all():
            raise ValueError(f"per_row must have a finite value for each of {len(self._stimuli)} rows.")
        indices = np.searchsorted(np.quantile(values, np.arange(1, bins) / bins), values)
        return {
            "metric": metric,
            "bins": [self._score_bin(indices == index, values, metric) for index in np.unique(indices)],
        }

    def _score_bin(self, mask: np.ndarray, values: np.ndarray, metric: str) -> ScoreBin:
        stimuli = self._stimuli[mask].tolist()
        resampler = Resampler([""] * len(stimuli), stimuli, self._resamples, self._seed, self._units)
        by_system = {system: scores.statistics[metric].select_items(mask) for system, scores in self.scores.items()}
        [estimates] = resampler.compute_estimates([by_system])
        return {
            "from": float(values[mask].min()),
            "to": float(values[mask].max()),
            "captions": len(stimuli),
            "systems": estimates["mean"],
        }
