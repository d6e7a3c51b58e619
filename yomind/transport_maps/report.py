"""The `report.html` of `explain`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import ImageOps

from dataset_scripts.image_decoding import decode_image
from dataset_scripts.store import PreparedDataset
from yomind.core.reporting import Thumbnails, write_page
from yomind.transport_maps import measures, visualization
from yomind.transport_maps.gaze import Gaze, compute_gaze_histogram
from yomind.transport_maps.records import StimulusMap, group_maps

THUMBNAIL_SIDE, HISTOGRAM_BINS = 320, 21
NEARLY_FLAT_FRACTION = 0.95  # the report has a notice if the spread is at least this fraction of the elements


def write_report(
    path: Path,
    data: PreparedDataset,
    maps: Sequence[StimulusMap],
    summary: Mapping[str, object],
    displayed_stimuli: Sequence[str],
    selection_method: str,
    captions: Mapping[tuple[str, str], str],
    gaze: Gaze,
) -> None:
    """Render the items of `summary`, and the maps and decoded `captions` of `displayed_stimuli`."""
    grid, thumbnails = maps[0].own.grid, Thumbnails(THUMBNAIL_SIDE)
    for stimulus, image in data.images(displayed_stimuli) if grid else ():
        thumbnails.add(stimulus, ImageOps.fit(decode_image(image), (THUMBNAIL_SIDE, THUMBNAIL_SIDE)))
    by_stimulus, by_subject = group_maps(maps, "stimulus"), group_maps(maps, "subject")
    subject_gaze = {subject: [points for key, points in gaze.items() if key[0] == subject] for subject in by_subject}
    token_count = np.mean([len(item.own.get_token_mass()) for item in maps])
    measure, element_count = ("image_spread", grid**2) if grid else ("word_spread", token_count)
    spreads = [
        measures.average_measures([item.own for item in group])[0][measure] or 0 for group in by_subject.values()
    ]
    write_page(
        path,
        Path(__file__).with_name("report.html.jinja"),
        **summary,
        grid=grid,
        is_category_design=data.is_category_design,
        task=data.test_task,
        token_count=token_count,
        is_nearly_flat=min(spreads) >= NEARLY_FLAT_FRACTION * element_count,
        displayed_maps={stimulus: by_stimulus[stimulus] for stimulus in displayed_stimuli},
        selection_method=selection_method,
        captions=captions,
        positions=gaze,
        mean_maps={
            subject: np.mean([(item.own.image(), item.control.image()) for item in group], 0)
            for subject, group in by_subject.items()
        },
        histograms={
            subject: compute_gaze_histogram(np.vstack(points), HISTOGRAM_BINS)
            for subject, points in subject_gaze.items()
            if points
        },
        thumbnails=thumbnails,
        visualization=visualization,
        measures=measures,
    )
