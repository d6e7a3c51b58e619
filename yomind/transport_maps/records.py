"""The maps that `explain` returns, and the arrays of `maps.npz`, which docs/maps.md lists."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np


class Word(NamedTuple):
    spelling: str  # as CLIP's tokenizer normalizes it: lowercase, with punctuation as separate words
    text: int  # the index of its text among the stimulus's texts
    tokens: int  # its token count


@dataclass
class Plan:
    """A transport plan whose rows are summed by region. A row has a mass of 1, minus what goes to the dustbin."""

    mass: np.ndarray  # (regions, elements): image patches in row-major order, then CLIP's text tokens
    row_counts: dict[str, int]  # by region, with the CLS token first
    grid: int  # image patches per side
    words: list[Word]

    @property
    def regions(self) -> list[str]:
        return list(self.row_counts)

    def get_element_mass(self, region: str | None = None) -> np.ndarray:
        """Return (elements,), the mass from `region`, or from all regions."""
        if region is not None and region not in self.row_counts:
            raise ValueError(f"There is no region {region!r}; the regions are {', '.join(self.regions)}.")
        return self.mass.sum(0) if region is None else self.mass[self.regions.index(region)]

    def image(self, region: str | None = None) -> np.ndarray:
        """Return (grid, grid), the mass on the image's central square, with row 0 at the top."""
        return self.get_element_mass(region)[: self.grid**2].reshape(self.grid, self.grid)

    def get_token_mass(self, region: str | None = None) -> np.ndarray:
        return self.get_element_mass(region)[self.grid**2 :]

    def word_mass(self, region: str | None = None) -> np.ndarray:
        """Return (words,), the sum over each word's tokens."""
        word_indices = np.repeat(np.arange(len(self.words)), np.array([word.tokens for word in self.words], int))
        return np.bincount(word_indices, self.get_token_mass(region), len(self.words)).astype(np.float32)


class SplitHalfPlans(NamedTuple):
    """Plans from disjoint repeats of one stimulus."""

    first: Plan  # from its first, third, ... trials
    second: Plan  # from its other trials
    control: Plan  # from the `second` trials of another stimulus


@dataclass
class StimulusMap:
    subject: str
    stimulus: str
    own: Plan  # from the mean of the stimulus's trials
    control: Plan  # from the same subject's mean for `control_stimulus`
    control_stimulus: str
    halves: SplitHalfPlans | None  # None unless this stimulus and at least one other were repeated


def group_maps(maps: Sequence[StimulusMap], field: Literal["subject", "stimulus"]) -> dict[str, list[StimulusMap]]:
    groups = defaultdict(list)
    for item in maps:
        groups[getattr(item, field)].append(item)
    return groups


def build_map_arrays(maps: Sequence[StimulusMap]) -> dict[str, np.ndarray]:
    """Return numeric and fixed-width string arrays, which need no pickling. A region that a subject lacks is NaN."""
    regions = list(dict.fromkeys(region for item in maps for region in item.own.regions))
    words = [word for item in maps for word in item.own.words]
    arrays = {
        "subject": np.array([item.subject for item in maps]),
        "stimulus": np.array([item.stimulus for item in maps]),
        "control_stimulus": np.array([item.control_stimulus for item in maps]),
        "region": np.array(regions),
        "word": np.array([word.spelling for word in words], str),
        "word_text": np.array([word.text for word in words], int),
        "word_tokens": np.array([word.tokens for word in words], int),
        "word_map": np.repeat(np.arange(len(maps)), [len(item.own.words) for item in maps]),
    }
    for prefix, plans in (("", [item.own for item in maps]), ("control_", [item.control for item in maps])):
        image_mass, word_mass = (
            [[get(plan, name) if name in plan.row_counts else get(plan) * np.nan for name in regions] for plan in plans]
            for get in (Plan.image, Plan.word_mass)
        )
        arrays |= {
            f"{prefix}mass": np.stack([plan.image() for plan in plans]),
            f"{prefix}word_mass": np.concatenate([plan.word_mass() for plan in plans]),
            f"{prefix}region_mass": np.array(image_mass),
            f"{prefix}region_word_mass": np.concatenate(word_mass, axis=1).T,
        }
    return arrays
