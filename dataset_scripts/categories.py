"""Stimulus categories: their template captions, and the designs in which the same stimuli recur in every run.

Everything after `prepare` relies on a stimulus having one split. So in such a design, the presentations of a stimulus
in each run are stored as a stimulus of their own, whose attribute `source_stimulus` has the original name.
"""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace

import pandas as pd

from dataset_scripts.messages import format_truncated_list
from dataset_scripts.records import ImageLoader, SourceDataset

CATEGORY, SOURCE_STIMULUS = "category", "source_stimulus"
TEMPLATE_PREFIX = "a picture of "
MIN_RUN_COUNT = 4  # with fewer, a held-out split is a part of a run

logger = logging.getLogger(__name__)


def format_category_words(category: str) -> str:
    """Return lowercase words: `hot_dog`, `HotDog` and `hot-dog` give `hot dog`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|_|(?<=\w)-(?=\w)", " ", category)
    return " ".join(spaced.casefold().split()) or category


def format_category_caption(category: str) -> str:
    words = format_category_words(category)
    has_no_article = re.search(r"[^su]s$|^\W*\d", words)  # a plural or a number
    return TEMPLATE_PREFIX + ("" if has_no_article else "an " if words[0] in "aeiou" else "a ") + words


class CategoryMatcher:
    """Finds the categories that a caption names, as whole words, in the singular or with a plural ending."""

    def __init__(self, categories: Iterable[str]) -> None:
        # The longest name comes first, so that "hot dog" does not also name "dog".
        names = sorted({format_category_words(name) for name in categories if name}, key=len, reverse=True)
        self._pattern = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, names))})(?:e?s)?(?!\w)")

    def names_only(self, caption: str, category: str) -> bool:
        """Return whether `caption` names `category` and no other. The template's own words name none."""
        text = re.sub(rf"^{TEMPLATE_PREFIX}(an? )?", "", format_category_words(caption))
        return set(self._pattern.findall(text)) == {format_category_words(category)}


def apply_categories(source: SourceDataset) -> SourceDataset:
    """Return `source` with the trials' `category` as an attribute of their stimuli.

    If all stimuli of each category have the same captions or none, the result is a category design.
    """
    trials = source.concatenate_trials()
    if (trials.category == "").all():
        return source
    pairs = trials[trials.category != ""].drop_duplicates(["stimulus", CATEGORY])
    if len(ambiguous := pairs.stimulus[pairs.stimulus.duplicated()].unique()):
        problem = f"The stimuli {format_truncated_list(ambiguous)} each have several categories"
        if not any(source.captions.values()):
            raise ValueError(f"{problem}; expected one. Correct the category column, or omit the stimulus column.")
        logger.warning("%s, so the category column is ignored.", problem)
        return source
    categories = dict.fromkeys(trials.stimulus.unique(), "") | dict(zip(pairs.stimulus, pairs.category))
    source = replace(source, attributes=source.attributes | {CATEGORY: categories})
    distinct_captions = {(category, *source.captions.get(name, ())) for name, category in categories.items()}
    if len(distinct_captions) > len(set(categories.values())):
        return source
    captions = {
        name: source.captions.get(name) or ([format_category_caption(category)] if category else [])
        for name, category in categories.items()
    }
    source = replace(source, captions=captions, is_category_design=True)
    return _separate_presentations(source, trials) if _has_recurring_stimuli(trials) else source


def _has_recurring_stimuli(trials: pd.DataFrame) -> bool:
    """Return whether the stimuli are the categories, lie in several stated splits, or mostly recur in half the runs."""
    run_indices = trials.groupby(["session", "run"]).ngroup()
    run_counts = run_indices.groupby([trials.subject, trials.task]).transform("nunique")
    stimulus_run_counts = run_indices.groupby([trials.subject, trials.task, trials.stimulus]).transform("nunique")
    return bool(
        trials.stimulus.nunique() == trials.category.nunique()
        or (trials[trials.split != ""].groupby("stimulus").split.nunique() > 1).any()
        or (stimulus_run_counts >= (run_counts / 2).clip(lower=2)).mean() > 0.5
    )


def _separate_presentations(source: SourceDataset, trials: pd.DataFrame) -> SourceDataset:
    """Rename each stimulus by its run or, where a split must be drawn from few runs, by its block of trials."""
    run_counts = trials.groupby(["session", "run"]).ngroup().groupby([trials.subject, trials.task]).transform("nunique")
    block_numbers = (trials.stimulus != trials.stimulus.shift()).groupby(trials.subject).cumsum().astype(str)
    is_held_out = trials.split.isin(["validation", "test"])
    names = (
        (trials.stimulus + " @ session " + trials.session)
        + (", run " + trials.run).where(trials.run != "", "")
        + (", " + trials.subject + " block " + block_numbers).where((run_counts < MIN_RUN_COUNT) & ~is_held_out, "")
        + (", " + trials.split).where(is_held_out, "")
    )
    # A stimulus that the source keeps for testing alone needs no new name, so its repeats are averaged across runs.
    names = names.mask((trials.split == "test").groupby(trials.stimulus).transform("all"), trials.stimulus)
    originals, images = dict(zip(names, trials.stimulus)), source.images
    attributes = {
        column: {name: values[original] for name, original in originals.items()}
        for column, values in source.attributes.items()
    }
    return replace(
        source.replace_trial_column("stimulus", names),
        captions={name: source.captions[original] for name, original in originals.items()},
        images=images
        and ImageLoader(lambda name: images.load(originals[name]), lambda name: images.file(originals[name])),
        attributes=attributes | {SOURCE_STIMULUS: originals},  # type: ignore[arg-type]  # each column keeps its type
    )
