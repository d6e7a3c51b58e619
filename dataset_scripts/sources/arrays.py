"""A lab's own scans as objects in memory."""

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import cast

from dataset_scripts.betas import MATLAB_KEY, PYTHON_KEY, BetasObject, BetasSource
from dataset_scripts.caption_reader import CaptionSource
from dataset_scripts.captions import read_captions
from dataset_scripts.messages import format_truncated_list
from dataset_scripts.outputs import check_output
from dataset_scripts.records import SourceDataset
from dataset_scripts.sources.selection import DEFAULT_CREDIT, DEFAULT_TERMS, collect_stimuli, find_known_stimuli
from dataset_scripts.subject_reader import read_subject
from dataset_scripts.tables import TableObject, TableSource
from dataset_scripts.trial_tables import TrialOptions
from dataset_scripts.volumes import MaskObject, MaskSource
from dataset_scripts.writer import DATASET_OUTPUT, write_dataset


def prepare_arrays(
    betas: str | Path | BetasObject | Mapping[str, BetasSource],
    trials: str | Path | TableObject | Mapping[str, TableSource],
    output_directory: str | Path,
    *,
    subject: str = "sub-01",
    captions: CaptionSource | None = None,
    images: str | Path | None = None,
    mask: str | Path | MaskObject | Mapping[str, MaskSource] | None = None,
    regions: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    stimulus_column: str = "stimulus",
    run_column: str = "run",
    category_column: str = "category",
    task_column: str = "task",
    captioned_only: bool = False,
    units: str = "as given",
    credit: str = DEFAULT_CREDIT,
    terms: str = DEFAULT_TERMS,
    simulated: bool = False,
    real: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write the dataset that `prepare("table", ...)` would, from objects in memory, and return its directory.

    For several subjects, `betas` is a dict by subject name. Each of `trials`, `mask` and `regions` is then either such
    a dict, or one value for all subjects. No argument is modified.

    Args:
        betas: A (trials, voxels) array, tensor or DataFrame, a nibabel image or a list of them, or GLMsingle's dict.
        trials: A row per trial, in the betas' order: a DataFrame, a dict of columns, or a list of stimulus names.
        output_directory: The dataset directory to write.
        subject: The subject's name, unless betas is a dict by subject.
        captions: The captions by stimulus: a dict, a DataFrame or a file.
        images: A directory that contains the stimuli's image files.
        mask: The voxels to take from volumes, as a nibabel image or an array. Its labels are regions.
        regions: A region name for each voxel.
        stimulus_column: The column that names the stimulus.
        run_column: The column that names the scan run.
        category_column: The column that names the stimulus's category.
        task_column: The column that names the task.
        captioned_only: Omit the trials of stimuli that have no caption.
        units: The units of the betas, for the dataset card and the voxels' fingerprint.
        credit: Who made the data, for the dataset card.
        terms: The data's terms of use, for the dataset card.
        simulated: Mark the brain data as simulated.
        real: Mark the brain data as real fMRI.
        overwrite: Replace an existing dataset in the output directory.
    """
    if real and simulated:
        raise ValueError("real and simulated are both set, but brain data is one or the other. Set only one.")
    check_output(output_directory, DATASET_OUTPUT, overwrite)
    is_by_subject = isinstance(betas, Mapping) and betas.keys().isdisjoint([PYTHON_KEY, MATLAB_KEY])
    betas_by_subject = cast(Mapping[Hashable, BetasSource], betas if is_by_subject else {subject: betas})
    if not (names := list(betas_by_subject)):
        raise ValueError("betas is an empty dict; expected the betas of at least one subject.")
    texts = {} if captions is None else read_captions(captions)
    known_stimuli = find_known_stimuli(texts, images)
    options = TrialOptions(stimulus_column, run_column, category_column, task_column, known_stimuli=known_stimuli)
    subjects = [
        read_subject(
            str(name),
            betas_by_subject[name],
            _select_subject_value("trials", trials, name, names),
            mask=_select_subject_value("mask", mask, name, names),
            regions=_select_subject_value("regions", regions, name, names),
            options=options,
            units=units,
        )
        for name in names
    ]
    stimulus_captions, image_files = collect_stimuli(subjects, captions, images, captioned_only, texts)
    source = SourceDataset(
        "table", credit, terms, subjects, stimulus_captions, image_files, simulated=simulated, real=real
    )
    return write_dataset(source, Path(output_directory), overwrite)


def _select_subject_value[T](parameter: str, value: T | Mapping[str, T], name: Hashable, names: list[Hashable]) -> T:
    """Return the entry `name` of a dict by subject, or else `value`. Only `trials` may be a dict of columns."""
    if not isinstance(value, Mapping) or (parameter == "trials" and value.keys().isdisjoint(names)):
        return cast(T, value)
    if set(value) != set(names):
        raise ValueError(
            f"{parameter} has the subjects {format_truncated_list(list(map(str, value)))}, but betas has "
            f"{format_truncated_list(list(map(str, names)))}. Use the same keys in both."
        )
    return cast(Mapping[Hashable, T], value)[name]
