"""The writer of the dataset format."""

import hashlib
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, batched
from pathlib import Path

import pandas as pd
from pydantic import BaseModel
from tqdm.auto import tqdm

from dataset_scripts.card import format_dataset_card
from dataset_scripts.categories import apply_categories
from dataset_scripts.image_copies import compute_fingerprint
from dataset_scripts.images import encode_image
from dataset_scripts.manifest import CARD, FORMAT_VERSION, MANIFEST, SHARDS, Manifest, Shard, SubjectEntry
from dataset_scripts.messages import format_truncated_list, require_size
from dataset_scripts.outputs import Output, OutputKind, hash_content, open_output
from dataset_scripts.quality import VoxelFindings, inspect_voxels
from dataset_scripts.records import SPLITS, ImageLoader, Recording, SourceDataset, SourceSubject
from dataset_scripts.shards import IMAGES_PER_GROUP, read_columns, write_stimuli, write_trials, write_voxels
from dataset_scripts.splits import assign_splits, collect_source_splits
from dataset_scripts.tasks import name_runs_by_task

DATASET_OUTPUT = OutputKind("dataset", (MANIFEST, CARD, f"{SHARDS}/*/*-{'[0-9a-f]' * 16}.parquet"), '"format_version"')
STIMULI_PER_STEP, IMAGE_BYTES_PER_SHARD = 512, 2**28
MAX_SUBJECTS, MAX_VOXELS, MAX_TRIALS, MAX_STIMULI = 1_000, 2_000_000, 1_000_000, 1_000_000

logger = logging.getLogger(__name__)


class StepResult(BaseModel):
    shards: dict[str, list[Shard]]  # by split, or under "stimuli"
    findings: VoxelFindings = VoxelFindings()


def write_dataset(source: SourceDataset, out: Path, overwrite: bool = False) -> Path:
    """Write `source` to `out` atomically. After an interruption, the same call resumes the work."""
    with open_output(out, DATASET_OUTPUT, overwrite) as output:
        require_size("The source", len(source.subjects), MAX_SUBJECTS, "subjects", "Select fewer subjects.")
        for subject in source.subjects:
            _check_subject(subject)
        source = apply_categories(name_runs_by_task(source))
        source_splits = collect_source_splits(source)
        stimulus_shards = _write_all_stimuli(output, source)
        columns = read_columns([output.working_directory / shard.path for shard in stimulus_shards])
        fingerprints = dict(zip(columns["stimulus"], columns["image_fingerprint"])) if source.images else {}
        trials = assign_splits(source, source_splits, fingerprints)
        trials_by_subject = {name: rows.droplevel(0).sort_index() for name, rows in trials.groupby("subject")}
        if emptied := [subject.name for subject in source.subjects if subject.name not in trials_by_subject]:
            raise ValueError(
                f"Every stimulus of {format_truncated_list(emptied)} is a copy of a held-out image. Omit the subject."
            )
        manifest = Manifest(
            source=source.name,
            credit=source.credit,
            terms=source.terms,
            simulated=source.simulated,
            origin="simulated" if source.simulated else "real" if source.real else "unstated",
            has_images=source.images is not None,
            is_category_design=source.is_category_design,
            tasks={str(task): dict(Counter(rows.split)) for task, rows in trials.groupby("task", sort=False) if task},
            stimuli=stimulus_shards,
            subjects={
                subject.name: _write_subject(output, f"subject{index:03d}", subject, trials_by_subject[subject.name])
                for index, subject in enumerate(source.subjects)
            },
        )
        with output.publish() as staging_directory:
            (staging_directory / CARD).write_text(format_dataset_card(manifest), encoding="utf-8")
            (staging_directory / MANIFEST).write_text(json.dumps(manifest.model_dump(), indent=1))
            for shard in manifest.list_shards():
                (staging_directory / shard.path).parent.mkdir(parents=True, exist_ok=True)
                (output.working_directory / shard.path).rename(staging_directory / shard.path)
    if output.reused_step_count:
        logger.info("Resumed an interrupted run, and reused %d finished step(s).", output.reused_step_count)
    logger.info("Wrote %s.", out)
    return out


def _check_subject(subject: SourceSubject) -> None:
    voxel_count = len(subject.voxels.regions)
    require_size(subject.name, subject.row_count, MAX_TRIALS, "trials", "Prepare fewer sessions.")
    require_size(subject.name, voxel_count, MAX_VOXELS, "voxels", "Use a smaller mask.")
    if subject.name in ("default", "stimuli") or re.search(r"[<>:/\\|?*]", subject.name):
        raise ValueError(f"A subject cannot be named {subject.name!r}, since it also names a config. Rename it.")
    if subject.trials.empty:
        raise ValueError(f"No trial of {subject.name} has a stimulus.")
    for recording in subject.recordings:
        if recording.fmri.shape != (len(recording.trials), voxel_count):
            raise ValueError(
                f"{recording.get_name(subject.name)} has {len(recording.fmri):,} trials of "
                f"{recording.fmri.shape[1]:,} voxels, but {subject.name}'s other files describe "
                f"{len(recording.trials):,} trials of {voxel_count:,} voxels."
            )


def _run_step(output: Output, inputs: object, files: Iterable[Path], compute: Callable[[], StepResult]) -> StepResult:
    """Return `compute()`, or its stored result for the same `inputs` and the same content of `files`."""
    step_inputs = [FORMAT_VERSION, inputs, [hash_content(file) for file in dict.fromkeys(files)]]
    if stored := output.load_step(step_inputs):
        return StepResult.model_validate(stored)
    result = compute()
    paths = [output.working_directory / shard.path for shards in result.shards.values() for shard in shards]
    output.save_step(step_inputs, result.model_dump(mode="json"), paths)
    return result


def _write_all_stimuli(output: Output, source: SourceDataset) -> list[Shard]:
    # Sorting by length first puts numbered stimuli in the order of the files that hold them.
    unique_stimuli = {name for subject in source.subjects for name in subject.trials.stimulus.tolist()}
    stimuli = sorted(unique_stimuli, key=lambda name: (len(name), name))
    require_size("The source", len(stimuli), MAX_STIMULI, "stimuli", "Select fewer subjects or sessions.")
    if uncaptioned := [name for name in stimuli if not source.captions.get(name)]:
        examples = format_truncated_list(uncaptioned, 3)
        logger.warning("%d of %d stimuli have no caption: %s.", len(uncaptioned), len(stimuli), examples)
    shards = []
    for index, names in enumerate(tqdm(list(batched(stimuli, STIMULI_PER_STEP)), desc="stimuli", disable=None)):
        rows = {
            name: {"captions": source.captions.get(name, [])}
            | {column: values[name] for column, values in source.attributes.items()}
            for name in names
        }
        files = [source.images.file(name) for name in names] if source.images else []
        compute = partial(_write_stimulus_batch, output.working_directory, f"stimuli/{index:05d}", rows, source.images)
        shards += _run_step(output, [index, rows], files, compute).shards["stimuli"]
    return shards


def _write_stimulus_batch(
    directory: Path, stem: str, rows: Mapping[str, Mapping[str, object]], images: ImageLoader | None
) -> StepResult:
    """Write `rows`, by stimulus, with their images. A new shard starts after `IMAGE_BYTES_PER_SHARD` bytes."""
    shards: list[Shard] = []
    pending_rows, pending_bytes = [], 0
    groups = list(batched(rows, IMAGES_PER_GROUP))
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for group in groups:
            for name, (image_columns, size) in zip(group, pool.map(partial(_load_image_columns, images), group)):
                pending_rows.append({"stimulus": name, **rows[name], **image_columns})
                pending_bytes += size
            if group is groups[-1] or pending_bytes > IMAGE_BYTES_PER_SHARD:
                shards.append(write_stimuli(directory, f"{stem}-{len(shards)}", pending_rows))
                pending_rows, pending_bytes = [], 0
    return StepResult(shards={"stimuli": shards})


def _load_image_columns(images: ImageLoader | None, stimulus: str) -> tuple[Mapping[str, object], int]:
    """Return the image columns of the stimulus's row, and the image's size in bytes."""
    if images is None:
        return dict.fromkeys(["image_fingerprint", "image", "image_hash"]), 0
    content = encode_image(images, stimulus)
    return {
        "image_fingerprint": compute_fingerprint(content),
        "image": {"bytes": content},
        "image_hash": hashlib.sha256(content).hexdigest(),
    }, len(content)


def _write_subject(output: Output, subdirectory: str, subject: SourceSubject, all_trials: pd.DataFrame) -> SubjectEntry:
    """`all_trials` is the subject's part of the result of `assign_splits`, sorted by its index."""
    voxels, findings, fingerprint = subject.voxels, VoxelFindings(), subject.voxels.fingerprint
    shards: dict[str, list[Shard]] = {split: [] for split in SPLITS}
    offsets = accumulate((len(recording.trials) for recording in subject.recordings), initial=0)
    blocks = [
        (recording, offset, block)
        for recording, offset in zip(subject.recordings, offsets)
        for block in recording.fmri.iterate_blocks()
    ]
    for index, (recording, offset, block) in enumerate(tqdm(blocks, desc=subject.name, disable=None)):
        trials = all_trials.loc[offset + block.start : offset + block.stop - 1]
        trials = trials.set_axis(trials.index - offset)
        if trials.empty:
            continue
        stems = {split: f"{subdirectory}/{split}-{index:05d}" for split in trials.split.unique()}
        compute = partial(_write_trial_block, output.working_directory, stems, subject.name, recording, block, trials)
        inputs = [stems, fingerprint, trials.to_dict("split")]
        result = _run_step(output, inputs, recording.files, compute) if recording.files else compute()
        findings.merge(result.findings, recording.get_name(subject.name))
        for split in stems:
            shards[split] += result.shards[split]

    stimulus_counts = Counter(all_trials.drop_duplicates("stimulus").split)
    entry = SubjectEntry(
        voxels=write_voxels(output.working_directory, f"{subdirectory}/voxels", voxels, findings.count_voxels()),
        stimuli={split: stimulus_counts[split] for split in SPLITS},
        left_out=subject.row_count - len(all_trials),
        trials=shards,
    )
    region_sizes = Counter(voxels.regions)
    logger.info(
        "%s: %s; %d trial(s) left out.\n  %s voxels: %s.\n  Constant: %d. Always NaN: %d. NaN in some sessions: %d.",
        subject.name,
        ", ".join(
            f"{split} {entry.count_trials(split):,} trials of {entry.stimuli[split]:,} stimuli" for split in SPLITS
        ),
        entry.left_out,
        f"{entry.voxels.count:,}",
        format_truncated_list((f"{name} {region_sizes[name]:,}" for name in voxels.region_order), 30),
        entry.voxels.constant,
        entry.voxels.always_missing,
        entry.voxels.missing_in_some_sessions,
    )
    return entry


def _write_trial_block(
    directory: Path, stems: Mapping[str, str], subject: str, recording: Recording, block: slice, trials: pd.DataFrame
) -> StepResult:
    """Write a shard for each split in `stems`. `trials` is indexed by the rows of `recording`, within `block`."""
    fmri = recording.fmri[block]
    if len(trials) < len(fmri):
        fmri = fmri[trials.index - block.start]
    findings = inspect_voxels(fmri, trials.session, recording.get_name(subject))
    shards = {
        str(split): [write_trials(directory, stems[str(split)], subject, trials.iloc[rows], fmri[rows])]
        for split, rows in trials.groupby("split").indices.items()
    }
    return StepResult(shards=shards, findings=findings)
