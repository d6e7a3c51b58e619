"""One subject's betas, trials and mask, from files or from objects in memory."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from dataset_scripts.betas import Betas, BetasSource, open_betas
from dataset_scripts.records import Recording, SourceSubject, Voxels
from dataset_scripts.tables import TableSource, read_label_names
from dataset_scripts.text_files import read_text
from dataset_scripts.trial_tables import EventFiles, TrialCountError, TrialOptions, read_events, read_trials
from dataset_scripts.volumes import MaskSource, get_source_name


def read_subject(
    name: str,
    betas: BetasSource,
    trials: TableSource | EventFiles,
    *,
    mask: MaskSource | None = None,
    regions: Sequence[str] | Path | None = None,
    label_table: Path | None = None,
    options: TrialOptions | None = None,
    allow_pickle: bool = False,
    units: str = "as given",
) -> SourceSubject:
    """`regions` has a name or line per selected voxel. Without it, `label_table` may name the labels of `mask`."""
    opened = open_betas(betas, mask, allow_pickle)
    table = _read_subject_trials(name, opened, trials, options)
    voxel_count, region_order = opened.fmri.shape[1], []
    regions_name = get_source_name(regions, "regions")
    if isinstance(regions, Path):
        regions = [line.strip() for line in read_text(regions).split("\n") if line.strip()]
    if regions is not None and len(regions) != voxel_count:
        raise ValueError(f"{regions_name} has {len(regions):,} names, but {opened.name} has {voxel_count:,} voxels.")
    if regions is None and opened.labels is not None:
        names = read_label_names(label_table, sorted(set(opened.labels)))
        regions, region_order = [names[label] for label in opened.labels], list(names.values())
    elif regions is None:
        regions = opened.regions or ["all"] * voxel_count
    geometry = opened.coordinates, opened.grid, opened.affine
    voxels = Voxels([*map(str, regions)], region_order, *geometry, units, surface=opened.surface)
    return SourceSubject(name, voxels, [Recording(opened.fmri, table, opened.files)])


def _read_subject_trials(
    subject: str, betas: Betas, trials: TableSource | EventFiles, options: TrialOptions | None
) -> pd.DataFrame:
    if isinstance(trials, EventFiles) and betas.is_design_ordered:
        raise ValueError(
            f"{betas.name} follows the design's conditions, which need not be the order of the onsets in "
            f"{trials.paths[0].name}. Write a trials.csv with one row per trial, in the betas' order."
        )
    try:
        if isinstance(trials, EventFiles):
            return read_events(trials, len(betas.fmri), options, subject)
        return read_trials(trials, len(betas.fmri), options=options, subject=subject)
    except TrialCountError as error:
        if betas.fmri.shape[1] not in error.row_counts:
            raise
        raise ValueError(
            f"{error} The shape {betas.fmri.shape} of {betas.name} looks transposed; expected (trials, voxels). "
            "If it is, save or pass its transpose."
        ) from None
