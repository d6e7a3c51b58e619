"""A lab's own scans: a directory per subject, with betas, a trial table and optionally a mask."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from natsort import natsorted

from dataset_scripts.betas import IMAGE_SUFFIXES, SUFFIXES
from dataset_scripts.captions import read_captions
from dataset_scripts.directories import list_files
from dataset_scripts.messages import format_truncated_list
from dataset_scripts.records import SourceDataset, SourceSubject
from dataset_scripts.run_order import RunOrder
from dataset_scripts.sources.selection import (
    DEFAULT_CREDIT,
    DEFAULT_TERMS,
    collect_stimuli,
    find_known_stimuli,
    require_test_trials,
)
from dataset_scripts.subject_reader import read_subject
from dataset_scripts.text_files import WORKBOOK_SUFFIXES
from dataset_scripts.trial_tables import EventFiles, TrialOptions

HEMISPHERE = r"(?:hemi-[lr]|[lr]h?|left|right)"
QUALIFIERS = rf"(?:[_.-]{HEMISPHERE}|\+(?:orig|tlrc|acpc)|\.(?:dscalar|dtseries|dlabel|func|shape|label))*"
NUMBERS = r"(?:[_-]?(?:(?:run|ses|session|trial)[_-]?)?\d++)"
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *WORKBOOK_SUFFIXES)


def _compile_file_pattern(stem: str, suffixes: Sequence[str]) -> re.Pattern[str]:
    suffix = "|".join(map(re.escape, suffixes))
    return re.compile(rf"(?:{HEMISPHERE}[_.])?(?:{stem}){QUALIFIERS}(?:{suffix})", re.IGNORECASE)


# In order of preference: GLMsingle also writes the estimates of its earlier steps.
BETAS_FILES = [
    _compile_file_pattern(stem, SUFFIXES)
    for stem in ("betas?|TYPED_FITHRF_GLMDENOISE_RR", f"betas?{NUMBERS}+", "TYPEC_FITHRF_GLMDENOISE", "TYPEB_FITHRF")
]
MASK_FILE = _compile_file_pattern("mask", IMAGE_SUFFIXES)
TRIALS_FILE, LABELS_FILE = (_compile_file_pattern(stem, TABLE_SUFFIXES) for stem in ("trials", "labels"))
REGIONS_FILE = _compile_file_pattern("regions", [".txt"])
BIDS_PATTERNS = ("dataset_description.json", "sub-*/func/*_bold.*", "sub-*/ses-*/func/*_bold.*")
SUBJECT_DIRECTORY = re.compile(r"sub(j|ject)?(-\w+|_?\d+)", re.IGNORECASE)
SUBJECT_FILE = re.compile(r"type[a-d]_.*|betas?([_.].*)?|mask\.nii.*|trials\..*|[^.].*events\.tsv", re.IGNORECASE)

logger = logging.getLogger(__name__)


def read(
    path: Path,
    *,
    images: Path | str | None = None,
    captions: Path | str | None = None,
    subjects: Sequence[str] | None = None,
    stimulus_column: str = "stimulus",
    run_column: str = "run",
    category_column: str = "category",
    task_column: str = "task",
    where: Mapping[str, Sequence[str]] | None = None,
    test_where: Mapping[str, Sequence[str]] | None = None,
    run_order: RunOrder | None = None,
    captioned_only: bool = False,
    allow_pickle: bool = False,
    units: str = "as given",
    credit: str = DEFAULT_CREDIT,
    terms: str = DEFAULT_TERMS,
    simulated: bool = False,
    real: bool = False,
) -> SourceDataset:
    """Read your own scans: a directory per subject, with betas.* and trials.csv.

    Args:
        path: The directory that contains the subjects' directories, or one subject's directory.
        images: A directory that contains the stimuli's image files.
        captions: A caption file: COCO JSON, a JSON mapping, JSON Lines or CSV.
        subjects: The names of the subject directories to read. Default: all.
        stimulus_column: The column that names the stimulus. The default also matches stim_file.
        run_column: The column that names the scan run.
        category_column: The column that names the category. Without stimuli, each trial is its own stimulus.
        task_column: The column that names the task, such as perception or imagery.
        where: The rows that have a beta: the name of a column or of a BIDS entity, and its accepted values.
        test_where: The rows of the test split, selected as in `where`. It replaces a split column.
        run_order: Whether the betas follow the runs' acquisition times or their file names.
        captioned_only: Omit the trials of stimuli that have no caption.
        allow_pickle: Read GLMsingle's pickled .npy files. Unpickling can run code.
        units: The units of the betas, for the dataset card and the voxels' fingerprint.
        credit: Who made the data, for the dataset card.
        terms: The data's terms of use, for the dataset card.
        simulated: Mark the brain data as simulated.
        real: Mark the brain data as real fMRI.
    """
    if real and simulated:
        raise ValueError("real and simulated are both set, but brain data is one or the other. Set only one.")
    file_captions = {} if captions is None else read_captions(captions)
    known_stimuli = find_known_stimuli(file_captions, images)
    options = TrialOptions(stimulus_column, run_column, category_column, task_column, where, test_where, known_stimuli)
    records = [
        _read_subject_directory(name, directory, options, run_order, allow_pickle, units)
        for name, directory in _find_subject_directories(path, subjects).items()
    ]
    require_test_trials(records, test_where)
    stimulus_captions, image_files = collect_stimuli(records, captions, images, captioned_only, file_captions)
    return SourceDataset(
        "table", credit, terms, records, stimulus_captions, image_files, simulated=simulated, real=real
    )


def _find_subject_directories(path: Path, subjects: Sequence[str] | None) -> dict[str, Path]:
    # A subject whose files have unexpected names is included, so that it is reported instead of omitted.
    directories = {
        directory.name: directory
        for directory in natsorted(path.iterdir(), key=Path.as_posix)
        if directory.is_dir() and not directory.name.startswith((".", "__"))
        if (directory.name in subjects if subjects else _is_subject_directory(directory))
    }
    if not any(map(_has_subject_files, directories.values())):
        if not _has_subject_files(path) and any(any(path.glob(pattern)) for pattern in BIDS_PATTERNS):
            raise FileNotFoundError(
                f"{path} is a BIDS dataset, and has no betas. The source 'bids' estimates them from fMRIPrep's time "
                f"series: yomind prepare bids {path}"
            )
        name = path.resolve().name if path.name in ("", "..") else path.name
        directories = {name: path} if _list_betas_files(path) else {}
    if missing := [name for name in subjects or [] if name not in directories]:
        raise FileNotFoundError(f"{path} has no directory with betas for {format_truncated_list(missing)}.")
    if not directories:
        raise FileNotFoundError(f"{path} has no subject: expected directories that contain betas.* and trials.csv.")
    return directories


def _is_subject_directory(directory: Path) -> bool:
    if SUBJECT_DIRECTORY.fullmatch(directory.name) or _has_subject_files(directory):
        return True
    paths = [*directory.iterdir(), *directory.glob("*/*"), *directory.glob("ses-*/func/*")]
    return directory.name != "derivatives" and any(SUBJECT_FILE.fullmatch(path.name) for path in paths)


def _has_subject_files(directory: Path) -> bool:
    return bool(_list_betas_files(directory) or _list_matches(directory, TRIALS_FILE))


def _list_matches(directory: Path, pattern: re.Pattern[str]) -> list[Path]:
    return natsorted(
        (path for path in directory.iterdir() if pattern.fullmatch(path.name)), key=lambda path: path.name.lower()
    )


def _list_betas_files(directory: Path) -> list[Path]:
    paths = next(filter(None, (_list_matches(directory, pattern) for pattern in BETAS_FILES)), [])
    analyze_stems = {path.stem for path in paths if path.suffix.lower() == ".hdr"}  # SPM adds an affine as STEM.mat
    return [path for path in paths if path.suffix.lower() != ".mat" or path.stem not in analyze_stems]


def _require_one_series(paths: list[Path]) -> list[Path]:
    """Return `paths` if their names differ only in numbers and hemispheres."""
    name_by_pattern = {
        re.sub(rf"\d+|(?<![a-z]){HEMISPHERE}(?![a-z])", "#", path.name.lower()): path.name for path in paths
    }
    if len(name_by_pattern) > 1 or len({path.name.lower() for path in paths}) < len(paths):
        names = name_by_pattern.values() if len(name_by_pattern) > 1 else [path.name for path in paths]
        raise ValueError(f"{paths[0].parent} holds {' and '.join(names)}. Keep only the one to use.")
    return paths


def _find_unique_file(directory: Path, pattern: re.Pattern[str]) -> Path | None:
    paths = _list_matches(directory, pattern)
    if len(paths) > 1:
        raise ValueError(f"{directory} holds {' and '.join(path.name for path in paths)}. Keep only the one to use.")
    return paths[0] if paths else None


def _read_subject_directory(
    name: str, directory: Path, options: TrialOptions, run_order: RunOrder | None, allow_pickle: bool, units: str
) -> SourceSubject:
    betas_paths = _require_one_series(_list_betas_files(directory))
    mask_paths = _require_one_series(_list_matches(directory, MASK_FILE))
    if not betas_paths:
        raise FileNotFoundError(
            f"{directory} has no betas: expected betas, beta_0001 and so on, or GLMsingle's TYPEB, C or D file, "
            f"with one of the suffixes {', '.join(SUFFIXES)}. To omit this directory, list the others in `subjects`."
        )
    if betas_paths[0].name.upper().startswith(("TYPEB", "TYPEC")):
        logger.warning("%s has no TYPED file of GLMsingle, so %s is read.", directory, betas_paths[0].name)
    trials = _find_unique_file(directory, TRIALS_FILE) or EventFiles(
        [path for path in list_files(directory) if path.name.lower().endswith("events.tsv")], run_order
    )
    if isinstance(trials, EventFiles) and not trials.paths:
        raise FileNotFoundError(f"{directory} has neither trials.csv nor BIDS *_events.tsv files.")
    return read_subject(
        name,
        betas_paths,
        trials,
        mask=mask_paths[0] if len(mask_paths) == 1 else mask_paths or None,
        regions=_find_unique_file(directory, REGIONS_FILE),
        label_table=_find_unique_file(directory, LABELS_FILE),
        options=options,
        allow_pickle=allow_pickle,
        units=units,
    )
