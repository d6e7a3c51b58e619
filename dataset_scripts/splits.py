"""One split per stimulus, the same for all subjects."""

import logging
import re
from collections.abc import Iterable, Mapping

import pandas as pd

from dataset_scripts.image_copies import format_layout_words, group_copies
from dataset_scripts.messages import format_truncated_list
from dataset_scripts.records import SPLITS, SourceDataset
from dataset_scripts.run_splits import Captions, Design, analyze_design, hash_name, hold_out_in_time

# For a split that must be drawn: its fraction of a subject's stimuli, and its maximum stimulus count.
DRAWN_SPLIT_SIZES = {"test": (0.10, 1000), "validation": (0.05, 300)}
POOLS = {"test": [""], "validation": ["", "train"]}  # the splits that each is drawn from; "" is none
MAX_CONDITION_COUNT = 20

logger = logging.getLogger(__name__)


def collect_source_splits(source: SourceDataset) -> dict[str, str]:
    """Return the split that `source` states for each stimulus, if any. Raise `ValueError` for one with two splits."""
    trials = source.concatenate_trials().reset_index(drop=True)
    stated = trials[trials.split != ""].drop_duplicates(["stimulus", "split"])
    conflicts = stated[stated.duplicated("stimulus", keep=False)]
    if not conflicts.empty:
        descriptions = (conflicts.split + " for " + conflicts.subject).groupby(conflicts.stimulus, sort=False)
        leaks = [f"{stimulus} ({' and '.join(texts)})" for stimulus, texts in descriptions]
        raise ValueError(
            f"{len(leaks):,} stimuli lie in more than one split, so held-out stimuli would be trained on: "
            f"{format_truncated_list(leaks)}. Give each stimulus one split in all tables, or delete the split column. "
            "If the same stimuli recur by design, add a category column, and give no captions of single stimuli."
        )
    return dict(zip(stated.stimulus, stated.split))


def assign_splits(
    source: SourceDataset, source_splits: Mapping[str, str], fingerprints: Mapping[str, str]
) -> pd.DataFrame:
    """Return the trials to store, with their `split`, indexed by subject name and the index of `Subject.trials`.

    `fingerprints` has one per stimulus with an image: copies of an image share a split, except in a category design.
    """
    stored = source.concatenate_trials()[["subject", "stimulus", "session", "run", "task", "time_index"]]
    fingerprints = {} if source.is_category_design else fingerprints
    representatives = {name: name for name in stored.stimulus.unique()} | group_copies(fingerprints)
    splits, dropped = _merge_splits_of_copies(representatives, source_splits, source.published)
    stored = stored[~stored.stimulus.isin(dropped)]

    # Below, all copies of an image have the name of its representative.
    trials = stored.assign(stimulus=stored.stimulus.map(representatives)).reset_index(drop=True)
    trials["split"] = [splits.get(name, "") for name in trials.stimulus]
    trials["subject"] += "/" + trials.task  # so that each of a subject's tasks gets held-out trials
    trials = _draw_missing_splits(trials, source, fingerprints)
    return stored.iloc[trials.index].assign(split=trials.split.replace("", "train").to_numpy())


def _merge_splits_of_copies(
    representatives: Mapping[str, str], source_splits: Mapping[str, str], published: bool
) -> tuple[dict[str, str], set[str]]:
    """Return the source's split by representative, and the stimuli to omit as copies of held-out ones."""
    # Of an image's copies, the one whose split is last in SPLITS determines the split.
    ranked = sorted(source_splits, key=lambda name: SPLITS.index(source_splits[name]))
    retained = {representatives[name]: name for name in ranked}
    splits = {representative: source_splits[name] for representative, name in retained.items()}
    dropped = {name for name in ranked if source_splits[name] != splits[representatives[name]]}
    leaks = [
        " = ".join(f"{copy} ({source_splits[copy]})" for copy in (name, retained[representatives[name]]))
        for name in sorted(dropped)
    ]
    if leaks and not published:
        raise ValueError(
            f"{len(leaks):,} image(s) lie in more than one split under different names, as identical, resized or "
            f"recompressed copies: {format_truncated_list(leaks)}. Give the copies of an image one split."
        )
    if leaks:
        logger.warning(
            "Left out %d stimuli that are copies of held-out images: %s.", len(dropped), format_truncated_list(leaks)
        )
    return splits, dropped


def _draw_missing_splits(trials: pd.DataFrame, source: SourceDataset, fingerprints: Mapping[str, str]) -> pd.DataFrame:
    """Return the rows of `trials` to keep, with test and validation stimuli drawn for the subjects that have none."""
    # The source's test trials are excluded, so that their captions cannot affect training.
    pool = trials[
        trials.split.isin(POOLS["validation"])
        & (_mask_subjects_without(trials, "test") | _mask_subjects_without(trials, "validation"))
    ]
    caption_sets = _collect_caption_sets(pool.stimulus.unique().tolist(), source, fingerprints)
    designs = {str(name): analyze_design(rows, caption_sets) for name, rows in pool.groupby("subject")}
    has_similar_neighbors = any(design.has_similar_neighbors for design in designs.values())
    if (
        has_similar_neighbors
        or source.is_category_design
        or any(design.has_repeat_blocks for design in designs.values())
    ):
        separated = _draw_in_time(trials, designs)
        omitted_count = len(trials) - len(separated)
        # Contiguous repeats alone leak nothing, since they share a split, so they do not justify omitting many trials.
        if has_similar_neighbors or omitted_count <= len(trials) / 10:
            logger.log(
                logging.WARNING if omitted_count > len(trials) / 10 else logging.INFO,
                "%s, so whole runs, sessions or segments are held out. That "
                "omits %d of %d trials: those in a gap, and those whose stimulus and run are in different splits.",
                "This is a category design" if source.is_category_design else "Neighboring trials have related stimuli",
                omitted_count,
                len(trials),
            )
            return separated
    drawn = _draw_at_random(trials)
    _warn_about_held_out_conditions(drawn, drawn.split != trials.split)
    return drawn


def _mask_subjects_without(trials: pd.DataFrame, split: str) -> pd.Series:
    """Return the mask of the trials whose subject has no trial in `split`."""
    return ~trials.subject.isin(trials.subject[trials.split == split].unique())


def _collect_caption_sets(stimuli: list[str], source: SourceDataset, fingerprints: Mapping[str, str]) -> list[Captions]:
    """Captions may be written after `prepare`. Until then, the words of names and the images' layouts substitute."""
    if sum(bool(source.captions.get(name)) for name in stimuli) >= len(stimuli) / 2:
        return [source.captions]
    name_words = {name: re.findall(r"[^\W_]+", name) + re.findall(r"[^\W\d_]+", name) for name in stimuli}
    layouts = {name: format_layout_words(fingerprints[name]) for name in stimuli if name in fingerprints}
    return [source.captions, name_words, layouts]


def _draw_in_time(trials: pd.DataFrame, designs: Mapping[str, Design]) -> pd.DataFrame:
    for split, pool_splits in POOLS.items():
        remaining = trials[trials.split.isin(POOLS["validation"])]
        eligible = (
            _mask_subjects_without(trials, split) & trials.split.isin(pool_splits) & trials.subject.isin(list(designs))
        )[remaining.index]
        if eligible.any():
            held_out = hold_out_in_time(remaining, eligible.to_numpy(), designs, split, DRAWN_SPLIT_SIZES[split][1])
            trials = trials.drop(remaining.index[held_out.omitted])
            trials["split"] = trials.split.mask(trials.stimulus.isin(held_out.stimuli), split)
    return trials


def _draw_at_random(trials: pd.DataFrame) -> pd.DataFrame:
    for split, pool_splits in POOLS.items():
        pools = (
            trials[_mask_subjects_without(trials, split) & trials.split.isin(pool_splits)]
            .groupby("subject")
            .stimulus.unique()
        )
        stimuli = {name for pool in pools for name in _draw_stimuli(pool, split)}
        trials = trials.assign(split=trials.split.mask(trials.stimulus.isin(stimuli), split))
    return trials


def _draw_stimuli(pool: Iterable[str], split: str) -> list[str]:
    ranked = sorted(pool, key=lambda name: hash_name(split, name))
    fraction, max_count = DRAWN_SPLIT_SIZES[split]
    return ranked[: min(max(2, round(fraction * len(ranked))), max_count, len(ranked) // 2)]


def _warn_about_held_out_conditions(trials: pd.DataFrame, is_drawn: pd.Series) -> None:
    """Warn where a few stimuli recur across runs, as they do if the stimulus column names categories."""
    run_counts = trials.drop_duplicates(["subject", "session", "run", "stimulus"]).value_counts(["subject", "stimulus"])
    if is_drawn.any() and trials.stimulus.nunique() <= MAX_CONDITION_COUNT and run_counts.min() > 1:
        logger.warning(
            "Every stimulus recurs across runs, so whole stimuli are held out and never trained on: %s. If they are "
            "categories, name them in a category column, and whole runs are held out instead.",
            format_truncated_list(trials.stimulus[is_drawn].unique()),
        )
