"""A BIDS dataset with fMRIPrep's derivatives, from whose time series single-trial betas are estimated."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from tqdm.auto import tqdm

from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.messages import format_truncated_list
from dataset_scripts.records import Recording, SourceDataset, SourceSubject, build_trial_frame
from dataset_scripts.single_trial_glm import HrfModel, RunDesign, compute_lss_weights, estimate_betas
from dataset_scripts.sources.bids_events import EventOptions, read_run_events
from dataset_scripts.sources.bids_layout import Run, find_runs
from dataset_scripts.sources.bids_voxels import SurfaceSampler, VolumeSampler
from dataset_scripts.sources.selection import DEFAULT_CREDIT, DEFAULT_TERMS, collect_stimuli, require_test_trials

Confound = Literal["motion", "wm_csf", "global_signal", "compcor", "scrub", "none"]
COMPCOR_COMPONENT_COUNT = 6
MAX_REPETITION_TIME = 30  # in seconds; a larger value is in milliseconds
MAX_UNOBSERVED_FRACTION = 0.5  # of a run's events; more means that the onsets have another unit or origin

logger = logging.getLogger(__name__)


@dataclass
class _GlmOptions:
    confounds: Sequence[Confound]
    hrf_model: HrfModel
    high_pass: float
    slice_time_reference: float | None

    def __post_init__(self) -> None:
        if not set(self.confounds) <= set(get_args(Confound)):
            raise ValueError(f"confounds is {self.confounds!r}; expected a list of {', '.join(get_args(Confound))}.")
        if self.hrf_model not in get_args(HrfModel):
            raise ValueError(f"hrf_model is {self.hrf_model!r}; expected 'glover' or 'spm'.")
        if not 0 <= self.high_pass <= 0.1:
            raise ValueError(f"high_pass is {self.high_pass}; expected a frequency from 0 to 0.1 Hz, not a period.")
        if not 0 <= (self.slice_time_reference or 0) <= 1:
            raise ValueError(f"slice_time_reference is {self.slice_time_reference}; expected a fraction from 0 to 1.")
        self.confounds = sorted(set(self.confounds) - {"none"})

    def format_units(self) -> str:
        """Units are part of the voxels' fingerprint, so a resumed `prepare` never mixes betas of different models."""
        settings = [f"{self.hrf_model} HRF", f"high-pass {self.high_pass:g} Hz", *self.confounds]
        if self.slice_time_reference is not None:
            settings.append(f"slice time reference {self.slice_time_reference:g}")
        return f"percent signal change (LSS, {', '.join(settings)})"


def read(
    path: Path,
    *,
    task_label: Sequence[str] | None = None,
    derivatives_directory: Path | str | None = None,
    space_label: str | None = None,
    subjects: Sequence[int | str] | None = None,
    mask: Path | str | None = None,
    images: Path | str | None = None,
    captions: Path | str | None = None,
    stimulus_column: str | None = None,
    category_column: str | None = None,
    task_column: str | None = None,
    where: Mapping[str, Sequence[str]] | None = None,
    test_where: Mapping[str, Sequence[str]] | None = None,
    captioned_only: bool = False,
    confounds: Sequence[Confound] = ("motion",),
    hrf_model: HrfModel = "glover",
    high_pass: float = 1 / 128,
    slice_time_reference: float | None = None,
    credit: str = DEFAULT_CREDIT,
    terms: str = DEFAULT_TERMS,
    simulated: bool = False,
    real: bool = False,
) -> SourceDataset:
    """Estimate single-trial betas from fMRIPrep's time series and the events of a BIDS dataset.

    Args:
        path: The root directory of the raw BIDS dataset.
        task_label: The tasks to use. Required if more than one has events.
        derivatives_directory: fMRIPrep's output directory. Defaults to PATH/derivatives/fmriprep.
        space_label: The output space, such as T1w, MNI152NLin6Asym:res-2, fsaverage5 or fsLR. Defaults to T1w, then
            MNI152NLin2009cAsym, then any other.
        subjects: The subjects to use, such as 01 or sub-01. Defaults to all.
        mask: A mask or atlas in that space. {subject} in the path stands for a name such as sub-01, and {hemisphere}
            for L and R. Defaults to the whole brain.
        images: The directory of the stimulus images.
        captions: A file of captions by stimulus.
        stimulus_column: The events column that names the stimulus. Defaults to stimulus or stim_file.
        category_column: The events column that names the category. Without stimuli, each trial is its own stimulus.
        task_column: The events column that names the task. Defaults to task, then the task in the file name.
        where: Keep only the trials whose events column has one of the given values. The others are still modeled.
        test_where: The trials of the test split, selected as in `where`. It replaces a split column.
        captioned_only: Omit the trials whose stimulus has no caption.
        confounds: The groups of fMRIPrep's confounds to regress out.
        hrf_model: The hemodynamic response function.
        high_pass: The cutoff frequency of the drift model, in Hz.
        slice_time_reference: The time within a volume to which slices were corrected, as a fraction of the repetition
            time. Defaults to what the sidecars state.
        credit: Whom to credit, for the dataset card.
        terms: The terms of use, for the dataset card.
        simulated: State that the brain data is simulated.
        real: State that the brain data is measured.
    """
    if real and simulated:
        raise ValueError("real and simulated are both set; expected at most one.")
    glm_options = _GlmOptions(confounds, hrf_model, high_pass, slice_time_reference)
    event_options = EventOptions(stimulus_column, category_column, task_column, where or {}, test_where or {})
    derivatives = Path(derivatives_directory or path / "derivatives/fmriprep")
    tasks = [task_label] if isinstance(task_label, str) else task_label

    records = []
    for name, runs in find_runs(path, derivatives, subjects, tasks, space_label).items():
        subject_mask = Path(str(mask).replace("{subject}", name)) if mask else None
        sampler = (SurfaceSampler if runs[0].is_surface else VolumeSampler)(
            runs, subject_mask, glm_options.format_units()
        )
        progress = tqdm(runs, desc=f"{name} designs", unit="run", disable=None)
        recordings = [_open_run(run, sampler, event_options, glm_options) for run in progress]
        if not any(recordings):
            raise ValueError(
                f"No event of {name} is a trial, for example in {runs[0].events_file}. "
                "Check stimulus_column, category_column and where."
            )
        records.append(SourceSubject(name, sampler.voxels, [recording for recording in recordings if recording]))

    require_test_trials(records, test_where)
    stimulus_captions, image_files = collect_stimuli(records, captions, images, captioned_only)
    return SourceDataset("bids", credit, terms, records, stimulus_captions, image_files, simulated=simulated, real=real)


def _open_run(
    run: Run, sampler: VolumeSampler | SurfaceSampler, event_options: EventOptions, glm_options: _GlmOptions
) -> Recording | None:
    """Validate the inputs of `run` and return its lazy betas, or None if it has no trial."""
    events = read_run_events(run.events_file, run.stem, event_options)
    is_trial = (events.stimulus != "").to_numpy()
    if not is_trial.any():
        logger.warning("Omitted %s, since %s has no trial.", run.stem, run.events_file)
        return None
    volume_count, voxel_count = sampler.open_series(run).shape
    design = RunDesign(
        events.onset.to_numpy(),
        events.duration.to_numpy(),
        _compute_frame_times(run, volume_count, glm_options.slice_time_reference),
        *_load_confounds(run, volume_count, glm_options.confounds),
        glm_options.hrf_model,
        glm_options.high_pass,
    )
    if (design.onsets > design.frame_times[-1]).mean() > MAX_UNOBSERVED_FRACTION:
        raise ValueError(
            f"{run.events_file} has onsets up to {design.onsets[-1]:g}, but the run ends at "
            f"{design.frame_times[-1]:g} s. Onsets must be in seconds from the start of the first volume."
        )
    is_observed = design.find_observed_events()
    if len(lines := events.index[is_trial & ~is_observed]):
        logger.warning(
            "%s, line %s: omitted %d trial(s) whose response is outside the run or censored.",
            run.events_file,
            format_truncated_list(lines),
            len(lines),
        )
    indices = np.flatnonzero(is_trial & is_observed)
    if not len(indices):
        return None

    selected = events.iloc[indices].reset_index(drop=True)
    trials = build_trial_frame(selected.stimulus, run.entities.get("ses", "1"), selected.split, run.label)
    trials = trials.assign(
        category=selected.category, task=selected.task.replace("", run.entities["task"]), caption=selected.caption
    )
    betas = LazyArray((len(trials), voxel_count), partial(_compute_betas, run, sampler, design, indices))
    confounds_files = sorted(run.bold_files[0].parent.glob(f"{run.stem}_desc-confounds_*"))
    return Recording(betas, trials, [*run.bold_files, run.events_file, *run.sidecar_files, *confounds_files])


def _compute_betas(
    run: Run, sampler: VolumeSampler | SurfaceSampler, design: RunDesign, event_indices: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    weights = compute_lss_weights(design)[event_indices[rows]]
    if (is_inestimable := np.isnan(weights).any(axis=1)).any():
        raise ValueError(
            f"{run.events_file}: the trial at {design.onsets[event_indices[rows][is_inestimable][0]]:g} s is collinear "
            "with the other events, drifts and confounds. Use fewer confounds or a lower high_pass."
        )
    return estimate_betas(weights, sampler.open_series(run), design.retained_volumes)


def _compute_frame_times(run: Run, volume_count: int, slice_time_reference: float | None) -> np.ndarray:
    """Slice-time correction resamples a volume to `StartTime`, which fMRIPrep puts in its middle by default."""
    sidecar = run.read_sidecar()
    repetition_time = sidecar.get("RepetitionTime")
    if not isinstance(repetition_time, int | float) or not 0 < repetition_time <= MAX_REPETITION_TIME:
        raise ValueError(
            f"The JSON sidecars of {run.bold_files[0]} give the RepetitionTime {repetition_time!r}; expected seconds."
        )
    if volume_count < 2:
        raise ValueError(f"{run.bold_files[0]} has {volume_count} volume; expected a time series.")
    # Before version 21, fMRIPrep corrected every run with SliceTiming, and did not record that it had.
    is_corrected = sidecar.get("SliceTimingCorrected", "SliceTiming" in sidecar)
    start_time = sidecar.get("StartTime", repetition_time / 2 if is_corrected else 0)
    if slice_time_reference is not None:
        start_time = slice_time_reference * repetition_time
    return start_time + repetition_time * np.arange(volume_count, dtype=float)


def _load_confounds(run: Run, volume_count: int, groups: Sequence[Confound]) -> tuple[np.ndarray, np.ndarray]:
    """Return (volumes, confounds), and the indices of the volumes that are in steady state and not scrubbed."""
    if not groups:
        return np.empty((volume_count, 0)), np.arange(volume_count)
    from nilearn.interfaces.fmriprep import load_confounds

    # nilearn uses the name only to find the table, which all spaces share, and accepts few file extensions.
    name = run.bold_files[0].with_name(f"{run.stem}_desc-preproc_bold.nii.gz")
    strategy = [*groups, "high_pass"] if "compcor" in groups else list(groups)
    try:
        table, retained = load_confounds(str(name), strategy, motion="basic", n_compcor=COMPCOR_COMPONENT_COUNT)
    except (ValueError, TypeError, IndexError) as error:
        raise ValueError(
            f"Cannot load the confounds {', '.join(groups)} from {name.parent / run.stem}_desc-confounds_timeseries.tsv"
            f" ({error}). Set confounds to groups that it has, or to 'none'."
        ) from error
    if len(table) != volume_count:
        raise ValueError(
            f"{run.bold_files[0]} has {volume_count:,} volumes, but its confounds have {len(table):,} rows."
        )
    # The columns are centered, so 0 imputes the mean for n/a.
    return table.fillna(0).to_numpy(float), np.arange(volume_count) if retained is None else retained
