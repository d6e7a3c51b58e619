"""The transport plan of each test stimulus, and its control: the plan from another stimulus's brain activity."""

import zlib
from itertools import batched

import numpy as np
import torch
from tqdm.auto import tqdm

from modeling_yomind import YoMindModel
from modeling_yomind.voxel_statistics import group_rows
from yomind.core.statistics import draw_random_cycle
from yomind.core.trials import CorrectedTrials
from yomind.transport_maps.elements import Elements
from yomind.transport_maps.records import Plan, SplitHalfPlans, StimulusMap

BATCH_SIZE = 32


def sum_alternate_repeats(test: CorrectedTrials) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the sums of the odd and of the even repeats, (2, stimuli, voxels), and their counts, (2, stimuli)."""
    stimuli, indices = test.index_stimuli()
    for rows in group_rows(test.trials.stimulus).values():
        indices[rows[1::2]] += len(stimuli)
    sums = torch.zeros(2 * len(stimuli), test.trials.fmri.shape[1])
    for rows, values in test.iterate_blocks():
        sums.index_add_(0, indices[rows], values)
    return sums.unflatten(0, (2, -1)), indices.bincount(minlength=len(sums)).view(2, -1)


@torch.no_grad()
def compute_subject_maps(
    model: YoMindModel, test: CorrectedTrials, elements: Elements, seed: int
) -> tuple[list[StimulusMap], torch.Tensor]:
    """Return a map for each test stimulus of one subject, and the means of their trials, (stimuli, voxels)."""
    subject, stimuli = test.subject, test.index_stimuli()[0]
    if len(stimuli) < 2:
        raise ValueError(
            f"{subject} has 1 test stimulus, but a control needs 2. Mark more as test, or change subjects."
        )
    sums, counts = sum_alternate_repeats(test)
    means, half_means = sums.sum(0) / counts.sum(0)[:, None], sums.div_(counts.clamp(min=1)[..., None])
    # Seeded by name, so that a subject's controls do not depend on which other subjects are mapped.
    generator = np.random.default_rng([seed, zlib.crc32(subject.encode())])
    control_indices = draw_random_cycle(len(stimuli), generator)
    repeated_indices, half_control_indices = np.flatnonzero(counts[1]), np.arange(len(stimuli))
    half_control_indices[repeated_indices] = repeated_indices[draw_random_cycle(len(repeated_indices), generator)]

    region_rows = group_rows(["[CLS]", *model.config.get_subject(subject)["patch_names"]])
    row_counts = {region: len(rows) for region, rows in region_rows.items()}
    set_indices = {stimulus: index for index, stimulus in enumerate(elements.texts)}

    def compute_plans(fmri: torch.Tensor, batch: dict[str, torch.Tensor], names: list[str]) -> list[Plan]:
        plans = model(fmri=fmri, subject=subject, **{key: value.to(model.device) for key, value in batch.items()}).plan
        masses = torch.stack([plans[:, rows].float().sum(1) for rows in region_rows.values()], 1).cpu().numpy()
        return [
            Plan(mass[:, :element_count].copy(), row_counts, model.config.image_grid, elements.words[name])
            for mass, element_count, name in zip(masses, batch["element_mask"].sum(1).tolist(), names)
        ]

    maps = []
    for indices in map(list, batched(tqdm(range(len(stimuli)), f"Mapping {subject}", unit="stimulus"), BATCH_SIZE)):
        names = [stimuli[index] for index in indices]
        batch = elements.sets.batch([set_indices[name] for name in names])
        inputs = [means[indices], means[control_indices[indices]]]
        if len(repeated_indices) > 1:
            inputs += [*half_means[:, indices], half_means[1, half_control_indices[indices]]]
        for index, plan, control, *half_plans in zip(indices, *(compute_plans(fmri, batch, names) for fmri in inputs)):
            halves = SplitHalfPlans(*half_plans) if half_control_indices[index] != index else None
            maps.append(StimulusMap(subject, stimuli[index], plan, control, stimuli[control_indices[index]], halves))
    return maps, means
