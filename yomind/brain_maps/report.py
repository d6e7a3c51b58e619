"""The files of `compute_brain_maps`: maps, figures, tables and the report."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from dataset_scripts.outputs import OutputKind
from yomind.brain_maps.patterns import SIGNIFICANCE_LEVEL
from yomind.brain_maps.records import BrainMaps
from yomind.core.reporting import ORIGIN_LABELS, write_page
from yomind.core.reporting.csv_text import escape_csv_text

BRAIN_MAPS_OUTPUT = OutputKind(
    "brain-maps",
    ("settings.json", "report.html", "summary.csv", "regions.csv", "*/[0-9][0-9]-*"),
    '"permutation_count"',
)


def describe_result(summary: pd.DataFrame, origin: str) -> str:
    """Return a sentence that says for which texts any voxel is significant."""
    subject_count = summary.subject.nunique()
    counts = summary.significant_voxel_count.groupby(summary.text, sort=False)
    findings = [
        f"“{text}” in {values.sum():,} of {summary.voxel_count.iloc[0]:,} voxels"
        if subject_count == 1
        else f"“{text}” in {np.count_nonzero(values)} of {subject_count} subjects"
        for text, values in counts
    ]
    prefix = f"In this {ORIGIN_LABELS[origin]}"
    if (summary.min_attainable_p_value >= SIGNIFICANCE_LEVEL).all():
        return f"{prefix}, the stimuli vary too little within runs to test any voxel, so the maps are not evidence."
    if not summary.significant_voxel_count.any():
        return f"{prefix}, no voxel follows any of the texts beyond chance, so the maps may show only noise."
    return f"{prefix}, activity follows {'; '.join(findings)} (corrected p < {SIGNIFICANCE_LEVEL})."


def write_results(directory: Path, result: BrainMaps, origin: str, settings: Mapping[str, object]) -> None:
    from yomind.brain_maps.figures import write_figure  # nilearn's plotting takes seconds to import

    limit = max(float(np.abs(brain_map.pattern).max()) for brain_map in result.maps.values()) or 1.0
    figures = {}
    for key, brain_map in tqdm(result.maps.items(), desc="Figures", unit="map"):
        (subject_directory := directory / brain_map.subject).mkdir(exist_ok=True)
        brain_map.write_files(subject_directory)
        path = write_figure(brain_map, subject_directory, limit, ORIGIN_LABELS[origin])
        figures[key] = base64.b64encode(path.read_bytes()).decode()
    for name, table in (("summary", result.summary), ("regions", result.regions)):
        _write_csv(table, directory / f"{name}.csv")
    (directory / "settings.json").write_text(json.dumps({**settings, "origin": origin}, indent=2), "utf-8")
    write_page(
        directory / "report.html",
        Path(__file__).with_name("report.html.jinja"),
        **settings,
        origin=origin,
        verdict=result.verdict,
        significance_level=SIGNIFICANCE_LEVEL,
        rows=result.summary.astype(object).where(result.summary.notna(), None).to_dict("records"),
        regions={key: table.to_dict("records") for key, table in result.regions.groupby(["subject", "text"])},
        figures=figures,
    )


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table`, with an apostrophe before each text that a spreadsheet would evaluate as a formula."""
    escaped = table.map(lambda value: escape_csv_text(value) if isinstance(value, str) else value)
    escaped.to_csv(path, index=False, float_format="%.6g")
