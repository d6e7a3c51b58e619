"""The processor: checks fMRI and removes its drift before the model, and turns token ids into text after it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import PROCESSOR_NAME, cached_file

from .drift import estimate_offsets, subtract_drift
from .input_check import require_matching_input
from .private_hub import HubOption, PrivateHubMixin
from .rows import Names, Rows, broadcast_names, require_finite, split_by_subject, to_rows
from .statistics_file import load_statistics, save_statistics
from .voxel_statistics import VoxelStatistics, group_rows, summarize_runs

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token", "revision", "subfolder")


class YoMindProcessor(PrivateHubMixin, ProcessorMixin):
    """Refuses fMRI that does not match training, and subtracts each scan run's drift.

    Args:
        sessions: for each subject, the session of each training run whose offset is saved
        remove_drift: False leaves the values as they are
    """

    _auto_class = "AutoProcessor"

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        sessions: dict[str, list[str]] | None = None,
        remove_drift: bool = True,
    ) -> None:
        super().__init__(tokenizer)
        self.sessions, self.remove_drift = sessions or {}, remove_drift
        self.means: dict[str, VoxelStatistics] = {}

    def add_subject(self, subject: str, statistics: VoxelStatistics) -> None:
        self.means[subject], self.sessions[subject] = statistics, [session for session, _ in statistics.offsets]

    def __call__(
        self,
        fmri: Rows,
        subject: Names = None,
        session: Names = None,
        run: Names = None,
        *,
        check_input: bool = True,
        return_tensors: str = "pt",
    ) -> dict[str, Rows | Names]:
        """Return the arguments of `model.generate`.

        A training run's drift is known. That of any other is estimated from its rows here, so pass a new run whole.

        Args:
            fmri: (trials, voxels) in the source's units, or a list of rows if subjects differ
            subject: a name, or a name per trial
            session: a name, or a name per trial. Without it each run is a session, or else all rows are one new session
            run: the scan run within its session: a name, or a name per trial
            check_input: False accepts values that do not match training, here and in `generate`
        """
        if return_tensors != "pt":
            raise ValueError(f"return_tensors is {return_tensors!r}; only 'pt' is supported.")
        fmri = to_rows(fmri)
        runs = broadcast_names("" if run is None else run, len(fmri), "run")
        sessions = runs if session is None else broadcast_names(session, len(fmri), "session")
        voxel_counts = {name: len(statistics.mean) for name, statistics in self.means.items()}
        groups = []
        for name, rows, values in split_by_subject(fmri, subject, voxel_counts):
            statistics, keys = self.means[name], [(sessions[row], runs[row]) for row in rows]
            array = require_finite(values, torch.from_numpy(statistics.scale != 0), name, rows).numpy(force=True)
            if np.isnan(statistics.scale).any():  # format 1 without its model, so only `generate` can check the input
                statistics = statistics.estimate_scale(array)
            elif check_input:
                require_matching_input(statistics, array, keys, name)
            if self.remove_drift:
                offsets = estimate_offsets(statistics, summarize_runs(array, group_rows(keys)))
                array = subtract_drift(statistics, array, [offsets[key] for key in keys])
            groups.append((name, rows, torch.from_numpy(array).to(values.device)))
        options = {} if check_input else {"check_input": False}
        if len(groups) == 1:
            return {"fmri": groups[0][2], "subject": groups[0][0], **options}
        trials_by_row = {row: (name, trial) for name, rows, values in groups for row, trial in zip(rows, values)}
        names, trials = zip(*(trials_by_row[row] for row in range(len(fmri))))
        return {"fmri": list(trials), "subject": list(names), **options}

    def decode(self, token_ids: Tensor | list[int], **kwargs: bool) -> str | list[str]:
        text = self.tokenizer.decode(token_ids, **kwargs)
        return text.strip() if isinstance(text, str) else [line.strip() for line in text]

    def batch_decode(self, sequences: Iterable[Tensor | list[int]], **kwargs: bool) -> list[str]:
        return [self.tokenizer.decode(ids, **kwargs).strip() for ids in sequences]

    def save_pretrained(self, save_directory: str | Path, push_to_hub: bool = False, **kwargs: HubOption) -> list[str]:
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        save_statistics(Path(save_directory), self.means)
        return super().save_pretrained(save_directory, push_to_hub=push_to_hub, **kwargs)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **kwargs: HubOption) -> Self:
        options = {key: kwargs[key] for key in HUB_OPTIONS if key in kwargs}

        def find_file(name: str) -> str:
            path = cached_file(pretrained_model_name_or_path, name, **options)
            if path is None:  # transformers raises for every missing file but config.json
                raise FileNotFoundError(f"{pretrained_model_name_or_path} has no {name}.")
            return path

        # transformers would continue without these files, or fail without naming them.
        for name in (PROCESSOR_NAME, "tokenizer_config.json", "tokenizer.json"):
            _require_json(find_file(name))
        # The tokenizer is a standard one. Without a config, transformers would prompt about the model's code.
        processor = super().from_pretrained(pretrained_model_name_or_path, **kwargs | {"config": PreTrainedConfig()})
        processor.means = load_statistics(find_file, processor.sessions)
        return processor


def _require_json(path: str) -> None:
    try:
        json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). Copy or download the whole model directory again.") from error
