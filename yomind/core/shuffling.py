"""The pairing of a shuffled control, which exchanges whole resampling units."""

from collections.abc import Sequence

import numpy as np

from yomind.core.statistics import draw_random_cycle


def draw_control_indices(units: Sequence[int], generator: np.random.Generator) -> np.ndarray:
    """Return, for each item, the index of an item in another unit. `units` has each item's unit, and 2 or more values.

    A unit takes all its indices from one other unit, so the control's scores are as dependent as the true ones.
    """
    groups = [np.flatnonzero(np.equal(units, unit)) for unit in dict.fromkeys(units)]
    indices = np.empty(len(units), int)
    for sources, partner in zip(groups, draw_random_cycle(len(groups), generator)):
        indices[groups[partner]] = np.resize(sources, len(groups[partner]))
    return indices
