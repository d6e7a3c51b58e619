"""The dataset card, whose header also tells `load_dataset` which files form each config and split."""

import html
import re
from collections.abc import Collection

import yaml

from dataset_scripts.manifest import Manifest, SubjectEntry
from dataset_scripts.records import SPLITS

TEMPLATE = """\
---
{header}---

# fMRI trials prepared for Yo'Mind

{origin} Source: `{source}`. Format version {format_version}.

## Credit

{credit}

## Terms

{terms}

## Content

| Subject | Voxels | Units | Train | Validation | Test |
|---|---|---|---|---|---|
{rows}

Each split is given as trials / distinct stimuli. {split_note}

```python
from datasets import load_dataset

trials = load_dataset(DATA)              # a row per trial: subject, stimulus, session, run, time_index, fmri
one = load_dataset(DATA, SUBJECT)        # one subject, whose rows have equal lengths
stimuli = load_dataset(DATA, "stimuli")  # a row per stimulus: stimulus, captions, image
```

`fmri` is not standardized. `yomind.json` lists the files, among them each subject's voxel regions and coordinates.
"""


CATEGORY_DESIGN_NOTE = (
    "This is a category design: the same categories, and possibly the same images, lie in several splits. A stimulus "
    "that recurs is counted once per run, and `source_stimulus` has its original name."
)
ORIGIN_SENTENCES = {
    "real": "This dataset holds real fMRI.",
    "simulated": "**The brain data is simulated.**",
    "unstated": "Whoever prepared this dataset did not state whether its brain data is measured or simulated.",
}


def escape_markdown(text: str) -> str:
    """Return `text` on one line, such that a Markdown table or list shows it literally."""
    special = r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])"  # an underscore inside a word is not emphasis
    return re.sub(special, r"\\\g<0>", html.escape(" ".join(text.split()), quote=False))


def format_dataset_card(manifest: Manifest) -> str:
    data_files = {
        "default": _list_trial_files(manifest.subjects.values()),
        **{name: _list_trial_files([entry]) for name, entry in manifest.subjects.items()},
        "stimuli": [{"split": "train", "path": [shard.path for shard in manifest.stimuli]}],
    }
    header = {
        "tags": ["fmri", "yomind", *(["simulated"] if manifest.simulated else [])],
        "configs": [{"config_name": name, "data_files": files} for name, files in data_files.items()],
    }
    return TEMPLATE.format(
        header=yaml.safe_dump(header, sort_keys=False),
        origin=ORIGIN_SENTENCES[manifest.origin],
        split_note=CATEGORY_DESIGN_NOTE if manifest.is_category_design else "No stimulus lies in two splits.",
        source=manifest.source,
        format_version=manifest.format_version,
        credit=html.escape(manifest.credit, quote=False),
        terms=html.escape(manifest.terms, quote=False),
        rows="\n".join(_format_subject_row(name, entry) for name, entry in manifest.subjects.items()),
    )


def _format_subject_row(name: str, entry: SubjectEntry) -> str:
    sizes = [f"{entry.count_trials(split):,} / {entry.stimuli[split]:,}" for split in SPLITS]
    return f"| {' | '.join(map(escape_markdown, [name, f'{entry.voxels.count:,}', entry.voxels.units, *sizes]))} |"


def _list_trial_files(entries: Collection[SubjectEntry]) -> list[dict[str, object]]:
    """Return a config's `data_files`, without empty splits, which `datasets` rejects.

    Files are listed by name, not by pattern, so that `datasets` detects a missing one and keys its cache by content.
    """
    paths = {split: [shard.path for entry in entries for shard in entry.trials[split]] for split in SPLITS}
    return [{"split": split, "path": paths[split]} for split in SPLITS if paths[split]]
