"""`explain`: where a model's transport plan puts its mass, for every subject and test stimulus."""

import json
import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dataset_scripts.caption_reader import CaptionSource
from dataset_scripts.messages import format_truncated_list, require_files
from dataset_scripts.outputs import OutputKind, open_output
from dataset_scripts.store import PreparedDataset
from yomind.core.reporting import get_display_name
from yomind.semantics.texts import resolve_text_file
from yomind.transport_maps.gaze import Gaze, GazeCoordinates, convert_gaze, measure_gaze_agreement
from yomind.transport_maps.gaze_table import read_gaze_table
from yomind.transport_maps.measures import BaselineComparer, measure_agreement, measure_regions
from yomind.transport_maps.nsd_gaze import read_nsd_gaze
from yomind.transport_maps.records import Plan, StimulusMap, build_map_arrays, group_maps
from yomind.transport_maps.report import write_report

logger = logging.getLogger(__name__)
DEFAULT_DISPLAYED_STIMULI, MAX_DISPLAYED_STIMULI = 12, 200
MAPS_OUTPUT = OutputKind("maps", ("summary.json", "maps.npz", "report.html"), '"agreement"')


@dataclass
class Explanation:
    maps: dict[tuple[str, str], StimulusMap] = field(repr=False)  # by subject and stimulus
    summary: dict[str, Any]  # the content of summary.json


def explain(
    model: str | Path,
    data: str | Path,
    out: str | Path | None = None,
    *,
    subjects: Sequence[str] | None = None,
    task: str | None = None,
    show: int = DEFAULT_DISPLAYED_STIMULI,
    stimuli: Sequence[str] | None = None,
    gaze: str | Path | None = None,
    gaze_units: str | None = None,
    gaze_y: str | None = None,
    image_degrees: float | None = None,
    gaze_beyond: float = 0.0,
    descriptions: CaptionSource | None = None,
    clip: str | None = None,
    modalities: Sequence[str] | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Explanation:
    """Map the transport plan of every test stimulus over its image and words, each beside a control.

    Args:
        model: A model's directory or Hub id.
        data: A prepared dataset's directory or Hub id.
        out: The directory for `maps.npz`, `summary.json` and `report.html`. Without it, nothing is written or decoded.
        subjects: The subjects to map; by default all that the model and the dataset share.
        task: The task to map, if the dataset has several; by default the one that the model was trained on.
        show: The number of stimuli in the report, drawn at random.
        stimuli: The stimuli to display in the report, instead of a random draw.
        gaze: A table of `subject`, `stimulus`, `x` and `y`; or NSD's root directory.
        gaze_units: `fraction` (0 to 1 of the image's width and height) or `pixels` (of the image file), both from
            the image's top left corner; or `degrees`, from its center.
        gaze_y: The direction in which y grows, `up` or `down`. Required for degrees; otherwise `down` by default.
        image_degrees: The image's width in degrees. Required for gaze in degrees, and so for NSD.
        gaze_beyond: Use only gaze at least this far from the center, as a fraction of the image's shorter side.
        descriptions: The texts that the model was aligned to, if that file has moved.
        clip: The CLIP used in training, for a model without its `recipe.json`.
        modalities: The modalities used in training (`image`, `text`), for a model without its `recipe.json`.
        seed: The seed of the controls, the displayed stimuli and the intervals.
        overwrite: Replace earlier results in the output directory.
    """
    from yomind.core.split_assessment import assess_split
    from yomind.trained_models.captioning import decode_captions
    from yomind.trained_models.loading import load_trained_model
    from yomind.transport_maps.elements import rebuild_elements
    from yomind.transport_maps.plans import compute_subject_maps

    if not 0 <= (count := len(stimuli) if stimuli else show) <= MAX_DISPLAYED_STIMULI:
        raise ValueError(f"show or stimuli selects {count} stimuli; expected 0 to {MAX_DISPLAYED_STIMULI}.")
    if seed < 0:
        raise ValueError(f"seed is {seed}; it must be 0 or more.")
    if gaze is None and (gaze_units or gaze_y or image_degrees or gaze_beyond):
        raise ValueError("gaze_units, gaze_y, image_degrees and gaze_beyond describe gaze positions. Pass gaze too.")
    coordinates = (
        None if gaze is None else GazeCoordinates(_get_gaze_units(Path(gaze), gaze_units), gaze_y, image_degrees)
    )

    with nullcontext() if out is None else open_output(out, MAPS_OUTPUT, overwrite) as output:
        dataset, trained = PreparedDataset(data), load_trained_model(model)
        dataset = trained.select_tasks(dataset, task)
        tests = trained.load_test_trials(dataset, subjects)
        subjects = [test.subject for test in tests]
        test_stimuli = list(dict.fromkeys(stimulus for test in tests for stimulus in test.trials.stimulus))
        positions: Gaze = {}
        if gaze is not None and coordinates is not None:
            if not trained.model.config.image_grid:
                raise ValueError(f"{model} was aligned to text alone, so it has no image map to compare gaze with.")
            table = read_nsd_gaze(Path(gaze), subjects) if Path(gaze).is_dir() else read_gaze_table(Path(gaze), dataset)
            test_keys = {(test.subject, stimulus) for test in tests for stimulus in test.trials.stimulus}
            positions = convert_gaze(table, coordinates, dataset, test_keys, gaze_beyond)
        displayed, method = _select_displayed_stimuli(test_stimuli, show, stimuli, positions, seed)

        elements = rebuild_elements(
            trained, dataset, test_stimuli, resolve_text_file(descriptions), clip, modalities, subjects
        )
        maps, captions = [], {}
        for test in tests:
            subject_maps, means = compute_subject_maps(trained.model.eval(), test, elements, seed)
            maps += subject_maps
            rows = [row for row, item in enumerate(subject_maps) if item.stimulus in displayed]
            if output is not None and rows:
                for row, caption in zip(rows, decode_captions(trained, test.subject, means[rows])):
                    captions[test.subject, subject_maps[row].stimulus] = caption.text

        # The maps have no predicted text, so only the stimuli's texts and names determine the units.
        units = assess_split(dataset, subjects, {name: [name] for name in test_stimuli}, elements.texts).units
        comparer = BaselineComparer(seed, units)
        summary = {
            "model": get_display_name(trained.name),
            "data": get_display_name(dataset.name),
            "simulated": dataset.simulated,
            "origin": dataset.origin,
            "credit": dataset.credit,
            "alignment": trained.model.config.alignment,
            "alignment_label": trained.model.alignment.label,
            "stimuli": len(test_stimuli),
            "seed": seed,
            "regions": {subject: measure_regions(group) for subject, group in group_maps(maps, "subject").items()},
            "agreement": {
                "image": measure_agreement(maps, Plan.image, comparer),
                "words": measure_agreement(maps, Plan.get_token_mass, comparer),
            },
        }
        if coordinates is not None:
            summary["gaze"] = asdict(coordinates) | {
                "beyond": gaze_beyond,
                "positions": sum(map(len, positions.values())),
                "agreement": measure_gaze_agreement(maps, positions, comparer),
            }
        if output is not None:
            with output.publish() as directory:
                np.savez(directory / "maps.npz", allow_pickle=False, **build_map_arrays(maps))
                (directory / "summary.json").write_text(json.dumps(summary, indent=2), "utf-8")
                write_report(directory / "report.html", dataset, maps, summary, displayed, method, captions, positions)
            logger.info("Wrote maps.npz, summary.json and report.html to %s.", out)
        return Explanation({(item.subject, item.stimulus): item for item in maps}, summary)


def _get_gaze_units(path: Path, units: str | None) -> str | None:
    """Return `units` for a gaze table, and degrees for NSD's directory."""
    require_files([path], "gaze must be a table, or NSD's root directory.")
    if path.is_dir() and units not in (None, "degrees"):
        raise ValueError(f"{path} is a directory, so it is read as NSD, which uses degrees. Omit gaze_units.")
    return "degrees" if path.is_dir() else units


def _select_displayed_stimuli(
    test_stimuli: list[str], count: int, requested: Sequence[str] | None, gaze: Gaze, seed: int
) -> tuple[list[str], str]:
    """Return the report's stimuli and a description of how they were selected, which never depends on the maps."""
    if unknown := [name for name in requested or () if name not in test_stimuli]:
        raise ValueError(
            f"There is no test stimulus {format_truncated_list(unknown)}; "
            f"there are {format_truncated_list(test_stimuli)}."
        )
    if requested:
        return list(dict.fromkeys(requested)), "chosen by name"
    candidates = sorted({stimulus for _, stimulus in gaze} or test_stimuli)
    drawn = np.random.default_rng(seed).permutation(candidates)[:count].tolist()
    return sorted(drawn), "drawn at random" + (" from those with gaze" if gaze else "")
