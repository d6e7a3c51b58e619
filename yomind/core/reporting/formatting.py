"""Names, intervals and axis ticks as reports display them."""

import math
from collections.abc import Sequence
from pathlib import Path

from yomind.core.statistics import Estimate, Interval


def get_display_name(name: str) -> str:
    """Return a Hub id unchanged, or a local path's last component, so that shared results disclose no path."""
    return Path(name).resolve().name if Path(name).exists() else name


def format_interval(interval: Interval, decimals: int = 1) -> str:
    if interval["low"] is None:
        return "no interval"
    return f"{interval['low']:.{decimals}f} to {interval['high']:.{decimals}f}"


def compute_ticks(estimates: Sequence[Estimate]) -> list[float]:
    """Return at most 7 round values from 0 to at least the largest value or upper limit of `estimates`."""
    maximum = max(1.0, *(max(estimate["value"], estimate["high"] or 0) for estimate in estimates))
    magnitude = 10 ** math.floor(math.log10(maximum / 6))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if 6 * magnitude * factor >= maximum)
    return [step * index for index in range(math.ceil(maximum / step) + 1)]
