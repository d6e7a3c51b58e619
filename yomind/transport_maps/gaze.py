"""Gaze positions: their conversion to the central square that CLIP encodes, and their agreement with the maps."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dataset_scripts.image_decoding import decode_image
from dataset_scripts.store import PreparedDataset
from yomind.transport_maps.measures import BaselineComparer, EstimateTable, Observation, compute_correlation
from yomind.transport_maps.records import StimulusMap, group_maps

logger = logging.getLogger(__name__)
UNITS = {
    "fraction": "0 to 1 of the image's width and height, from its left and top edges",
    "pixels": "of the image file, from its left and top edges",
    "degrees": "from the image's center",
}
CENTER_STANDARD_DEVIATION = 0.25  # of the Gaussian baseline, as a fraction of the square's side
# Limits of plausible gaze, as fractions of the position count or of the image's side.
MAX_OFF_IMAGE_FRACTION, CORNER_FRACTION = 0.25, 1 / 7
MAX_MEDIAN_OFFSET, MAX_OVERFLOW_FRACTION = 0.15, 0.01  # if both are exceeded on one side, the origin is the screen's
MIN_SIGN_CHECK_COUNT = 50

# By subject and stimulus, (positions, 3): x and y from 0 to 1 across the square from its top left, and a duration.
type Gaze = dict[tuple[str, str], np.ndarray]


@dataclass
class GazeCoordinates:
    """The coordinate system of gaze positions. It cannot be inferred from their values, so it must be stated."""

    units: str | None
    y: str | None = None  # the direction in which y grows
    image_degrees: float | None = None

    def __post_init__(self) -> None:
        if self.units not in UNITS:
            choices = "; ".join(f"{name} ({meaning})" for name, meaning in UNITS.items())
            raise ValueError(f"gaze_units is {self.units!r}; expected one of: {choices}.")
        if self.units != "degrees":
            self.y = self.y or "down"
            if self.image_degrees is not None:
                raise ValueError(f"image_degrees is only for gaze in degrees, but gaze_units is {self.units!r}.")
        elif self.image_degrees is None or not 0 < self.image_degrees < math.inf:
            raise ValueError(
                f"image_degrees is {self.image_degrees}; gaze in degrees needs the image's width on the screen, "
                "above 0. For NSD it should be 8.4."
            )
        if self.y not in ("up", "down"):
            raise ValueError(f"gaze_y is {self.y!r}; expected 'up' or 'down', the direction in which y grows.")

    def convert_to_fractions(self, positions: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Return (positions, 2) as fractions of an image's `size`, (width, height), from its top left corner."""
        if self.image_degrees:
            positions = 0.5 + positions / self.image_degrees * size[0] / size
        elif self.units == "pixels":
            positions = positions / size
        return self.flip_upward_y(positions)

    def flip_upward_y(self, fractions: np.ndarray) -> np.ndarray:
        return fractions if self.y == "down" else fractions * [1, -1] + [0, 1]


def convert_gaze(
    table: pd.DataFrame,
    coordinates: GazeCoordinates,
    data: PreparedDataset,
    test_keys: set[tuple[str, str]],
    min_distance: float = 0.0,
) -> Gaze:
    """Return the positions on the central square of each (subject, stimulus) in `test_keys`.

    Args:
        table: has the columns `subject`, `stimulus`, `x`, `y` and `duration`
        min_distance: from the center, as a fraction of the square's side
    """
    groups = {
        (str(subject), str(stimulus)): rows[["x", "y", "duration"]].to_numpy(float)
        for (subject, stimulus), rows in table.groupby(["subject", "stimulus"])
        if (subject, stimulus) in test_keys
    }
    if not groups:
        raise ValueError("No gaze position belongs to a test stimulus of a mapped subject. Only those have maps.")
    values = np.vstack(list(groups.values()))[:, :2]
    sizes = {name: np.array(decode_image(image).size) for name, image in data.images(name for _, name in groups)}
    fractions = {key: coordinates.convert_to_fractions(rows[:, :2], sizes[key[1]]) for key, rows in groups.items()}
    if problem := _diagnose_units(values, np.vstack(list(fractions.values())), coordinates):
        raise ValueError(
            f"Read as {coordinates.units} ({UNITS[str(coordinates.units)]}), {problem}; they range from "
            f"{values.min():g} to {values.max():g}. Check gaze_units, and convert screen positions to the image's."
        )
    gaze = {}
    for (subject, stimulus), rows in groups.items():
        offsets = (fractions[subject, stimulus] - 0.5) * sizes[stimulus] / sizes[stimulus].min()
        mask = (np.abs(offsets) <= 0.5).all(1) & (np.linalg.norm(offsets, axis=1) >= min_distance) & (rows[:, 2] > 0)
        if mask.any():
            gaze[subject, stimulus] = np.column_stack([offsets + 0.5, rows[:, 2]])[mask]
    if not gaze:
        raise ValueError(f"No gaze position is in the image's central square and past gaze_beyond = {min_distance:g}.")
    logger.info("Using %d of the %d gaze positions on test stimuli.", sum(map(len, gaze.values())), len(values))
    return gaze


def _diagnose_units(values: np.ndarray, fractions: np.ndarray, coordinates: GazeCoordinates) -> str | None:
    """Return the evidence, if any, that `values` (positions, 2), converted to `fractions`, have other coordinates."""
    offsets = fractions - 0.5
    if (off_image_count := (np.abs(offsets) > 0.5).any(1).sum()) > MAX_OFF_IMAGE_FRACTION * len(values):
        return f"{off_image_count:,} of {len(values):,} gaze positions lie off their image"
    is_in_corner = np.abs(values).max() <= 2 or np.abs(coordinates.flip_upward_y(fractions)).max() < CORNER_FRACTION
    if coordinates.units == "pixels" and is_in_corner:
        return "all gaze positions lie in the corner at the origin, so they are not pixels"
    if coordinates.units == "degrees" and len(values) >= MIN_SIGN_CHECK_COUNT and values.min() >= 0:
        return "no gaze position is negative, so their origin is not the image's center"
    median = np.median(offsets, axis=0)
    overflow = (offsets * np.sign(median) > 0.5).mean(0)
    if ((np.abs(median) > MAX_MEDIAN_OFFSET) & (overflow > MAX_OVERFLOW_FRACTION)).any():
        return f"the gaze positions are centered on {(median + 0.5).round(2).tolist()} of the image, and cross its edge"
    return None


def compute_gaze_histogram(points: np.ndarray, grid: int) -> np.ndarray:
    """Return (grid, grid), the fraction of the total duration on each image patch, with row 0 at the top."""
    durations = np.histogram2d(points[:, 1], points[:, 0], grid, [(0, 1), (0, 1)], weights=points[:, 2])[0]
    return durations / durations.sum()


def measure_gaze_agreement(maps: Sequence[StimulusMap], gaze: Gaze, comparer: BaselineComparer) -> EstimateTable | None:
    """Correlate gaze with each map, and with three baselines that do not depend on that stimulus's brain activity.

    They are the `control`, a Gaussian at the `centre`, and the subject's mean gaze on the other stimuli (`habit`).
    """
    grid, observations = maps[0].own.grid, []
    gaussian = np.exp(-0.5 * (((np.arange(grid) + 0.5) / grid - 0.5) / CENTER_STANDARD_DEVIATION) ** 2)
    for subject, group in group_maps(
        [item for item in maps if (item.subject, item.stimulus) in gaze], "subject"
    ).items():
        histograms = [compute_gaze_histogram(gaze[subject, item.stimulus], grid) for item in group]
        total = np.sum(histograms, axis=0)
        for item, histogram in zip(group, histograms):
            predictors = [item.own.image(), item.control.image(), np.outer(gaussian, gaussian), total - histogram]
            values = compute_correlation(np.reshape(predictors, (-1, grid**2)), histogram.ravel())
            observations.append(Observation(subject, item.stimulus, values))
    return comparer.compare_observations(observations, ["control", "centre", "habit"])
