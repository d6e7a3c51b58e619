"""Checks that a model never saw a dataset's test stimuli.

A model's `seen` buffer holds hashes of keys for each stimulus, and each image's fingerprint after a marker. In a
category design, stimuli may recur in the test split but trials may not, so it also holds hashes of the trials.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from itertools import product
from pathlib import PurePosixPath

import numpy as np
import torch
import xxhash
from torch import Tensor

from dataset_scripts.captions import IMAGE_SUFFIX
from dataset_scripts.categories import CATEGORY
from dataset_scripts.image_copies import FINGERPRINT_BYTES, decode_fingerprints, find_copies
from dataset_scripts.messages import format_truncated_list
from dataset_scripts.store import PreparedDataset, Trials
from modeling_yomind import YoMindModel

FINGERPRINT_MARKER = 0x596F4D696E644650
INTEGER = np.dtype("<i8")
CATEGORY_DESIGN_KEY = "category design"
MIN_IDENTIFYING_WORDS = 12  # captions with fewer distinct words may come from a template


def hash_stimuli(data: PreparedDataset, stimuli: Sequence[str], subjects: Sequence[str] = ()) -> Tensor:
    """Return the `seen` values of the stimuli that a model was trained or validated on, with trials of `subjects`."""
    stimuli = sorted(set(stimuli))
    keys = [key for group in _compute_keys(data, stimuli, is_stored=True).values() for key in group]
    if data.is_category_design:
        keys += [_hash_key(CATEGORY_DESIGN_KEY), *_hash_categories(data, stimuli)]
        for subject, split in product(subjects, ("train", "validation")):
            keys += _hash_trials(data.trials(subject, split))
    hashes = np.unique(keys)
    fingerprints = decode_fingerprints(data.get_image_fingerprints(stimuli).values()).view(INTEGER)
    records = np.insert(fingerprints, 0, FINGERPRINT_MARKER, axis=1)
    return torch.tensor(np.concatenate([hashes.astype(np.int64), records.ravel()]))


def require_unseen(model: YoMindModel, data: PreparedDataset, subject: str) -> None:
    """Raise `ValueError` if a test stimulus was in training up to `subject`'s addition, or at all for a new one."""
    count = model.config.get_subject(subject)["seen_hashes"] if subject in model.config.subject_names else None
    seen, test = model.get_buffer("seen")[:count], data.trials(subject, "test")
    stimuli = list(dict.fromkeys(test.stimulus))
    if data.is_category_design and _hash_key(CATEGORY_DESIGN_KEY) in (hashes := set(seen.tolist())):
        if leaked_count := sum(key in hashes for key in _hash_trials(test)):
            raise ValueError(
                f"The model was trained on {leaked_count:,} of the {len(test):,} test trials of {subject} in "
                f"{data.name}. Use a dataset with the model's own split, or train a model on this one."
            )
    elif leaked := find_seen_stimuli(seen, data, stimuli):
        raise ValueError(
            f"The model was trained on {len(leaked):,} of the {len(stimuli):,} test stimuli of {data.name}, or on "
            f"copies: {format_truncated_list(leaked)}. "
            "Use a dataset with the model's own split, or train a model on this one."
        )


def find_seen_stimuli(seen: Tensor, data: PreparedDataset, stimuli: Sequence[str]) -> list[str]:
    """Return those of `stimuli` that are in `seen`, a concatenation of results of `hash_stimuli`."""
    values = seen.cpu().numpy().astype(INTEGER)
    starts = np.flatnonzero(values == FINGERPRINT_MARKER) + 1
    record_indices = starts[:, None] + np.arange(FINGERPRINT_BYTES // INTEGER.itemsize)
    hashes = set(np.delete(values, record_indices.ravel()).tolist())
    keys = _compute_keys(data, data.stimuli, is_stored=False)
    fingerprints = decode_fingerprints(data.get_image_fingerprints(stimuli).values())
    copied = set(find_copies(fingerprints, values[record_indices].view(np.uint8))[:, 0].tolist())
    return [name for index, name in enumerate(stimuli) if index in copied or not hashes.isdisjoint(keys[name])]


def find_seen_categories(seen: Tensor, data: PreparedDataset, stimuli: Sequence[str]) -> list[str]:
    """Return those of `stimuli` whose category is in `seen`."""
    hashes = set(seen.tolist())
    return [name for name, key in zip(stimuli, _hash_categories(data, stimuli)) if key in hashes]


def _hash_categories(data: PreparedDataset, stimuli: Sequence[str]) -> list[int]:
    return [_hash_key(f"category {category}") for category in data.get_attribute(CATEGORY, stimuli)]


def _hash_trials(trials: Trials) -> list[int]:
    """Return a hash of each trial's values. A constant trial is omitted, since unrelated ones can be equal."""
    rows = (row for block in trials.fmri.iterate_blocks() for row in trials.fmri[block])
    return [_hash_key(f"trial {xxhash.xxh3_128_hexdigest(row.tobytes())}") for row in rows if np.ptp(row)]


def _compute_keys(data: PreparedDataset, stimuli: Sequence[str], is_stored: bool) -> dict[str, list[int]]:
    """Return the hashes by which each stimulus is recognized, for storing in a model or for looking up in one.

    Unrelated datasets reuse names such as 1.jpg, so a name or captions alone count only if either side has no images.
    """
    exact_keys, loose_keys, names = {}, {}, data.get_source_names(stimuli)
    prefixes = ["name" if is_stored else "imageless"] if data.has_images else ["name", "imageless"]
    for name, image, captions in zip(names, data.get_image_hashes(stimuli), data.captions(stimuli)):
        stem, text = IMAGE_SUFFIX.sub("", name).casefold(), str(sorted(captions))
        exact_keys[name] = [f"{prefix} {name}" for prefix in prefixes]
        loose_keys[name] = [f"{prefix}:stem {stem}" for prefix in prefixes]
        if image is not None:
            exact_keys[name] += [f"image {image}"] + ([f"captioned {name} {text}"] if captions else [])
        if captions:
            loose_keys[name] += [f"{prefix}:file {PurePosixPath(stem).name} {text}" for prefix in prefixes]
        if len(set(re.findall(r"\w+", " ".join(captions).casefold()))) >= MIN_IDENTIFYING_WORDS:
            loose_keys[name] += [f"{prefix}:captions {text}" for prefix in prefixes]
    # A key that several stimuli share, such as a category's caption, identifies none of them.
    key_counts = Counter(key for keys in loose_keys.values() for key in keys)
    return {
        stimulus: [
            _hash_key(key) for key in exact_keys[name] + [key for key in loose_keys[name] if key_counts[key] == 1]
        ]
        for stimulus, name in zip(stimuli, names)
    }


def _hash_key(key: str) -> int:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "big", signed=True)
