"""Fitting a subject's ridge input layer in closed form, and its held-out predictions for the training trials."""

from collections.abc import Callable

import torch
from torch import Tensor

from modeling_yomind.input_layers import RidgeInput
from modeling_yomind.voxel_statistics import BLOCK_TRIALS, group_rows
from yomind.core.drift_fit import compute_run_fractions
from yomind.core.ridge import Ridge, solve_ridge
from yomind.core.trials import CorrectedTrials
from yomind.training.target_pca import StimulusSummaries

FOLD_COUNT = 6
NOISE_COMPONENTS = 64
NOISE_SAMPLES = 3000
TUNING_COMPONENTS = 64
MAX_FEATURE = 100.0  # features have a mean square near 1, so only an artefact gets here
ATTENTION_STEPS, ATTENTION_LEARNING_RATE = 40, 0.02
ATTENTION_SAMPLES = 8  # stimuli per parameter below which a subject's attention stays uniform


def fit_ridge_input(
    layer: RidgeInput, train: CorrectedTrials, summary_indices: Tensor, summaries: StimulusSummaries
) -> Tensor:
    """Set `layer.ridge`, and return the features that training uses: (trials, patches, feature width).

    Each trial's features come from a fit, voxel weights included, without its fold of stimuli. So they are as noisy as
    a test trial's. Folds are consecutive in time, because adjacent trials share noise and often captions.

    Args:
        summary_indices: (stimuli,) the index of each of `train.index_stimuli()` in `summaries`
    """
    stimulus_indices = train.index_stimuli()[1]
    means = torch.cat([layer.scale_voxels(block) for block in train.average_repeats().fmri.split(512)])
    remove_noise, noise_variance = _fit_denoiser(layer, train, means)
    remove_noise(means)
    covariates = torch.from_numpy(compute_run_fractions(train.trials))
    targets = unattended = summaries.features[summary_indices]
    voxel_weights = _compute_voxel_weights(means, unattended, noise_variance)
    ridge = Ridge(means * voxel_weights, covariates)
    if summaries.patches.shape[1] and len(summary_indices) >= ATTENTION_SAMPLES * summaries.patches.shape[2]:
        patches = summaries.patches[summary_indices]
        targets = summaries.apply_attention(
            summary_indices, _fit_attention(patches, ridge.compute_whitener(ridge.fit(targets).penalty))
        )
    fit = ridge.fit(targets)
    relative_penalty = fit.penalty / ridge.mean_eigenvalue
    del ridge

    def set_weights(weights: Tensor, scale: Tensor, offset: Tensor) -> None:
        layer.ridge.copy_(remove_noise(weights.T * scale).T)
        layer.offset.copy_(offset)

    features = torch.empty(len(stimulus_indices), len(layer.patch_sizes), targets.shape[1], dtype=torch.float16)
    folds = torch.arange(len(means)) * FOLD_COUNT // len(means)
    for fold in folds.unique():
        mask = folds != fold
        samples = means[mask]
        scale = _compute_voxel_weights(samples, unattended[mask], noise_variance)
        weights = solve_ridge(samples.mul_(scale), targets[mask], covariates[mask], relative_penalty)
        set_weights(weights, scale, targets[mask].mean(0))
        for rows in (~mask[stimulus_indices]).nonzero()[:, 0].split(BLOCK_TRIALS):
            features[rows] = layer(train.read(rows.tolist())).clamp(-MAX_FEATURE, MAX_FEATURE).half()
    set_weights(fit.weights, voxel_weights, targets.mean(0))
    return features


def _fit_denoiser(
    layer: RidgeInput, train: CorrectedTrials, means: Tensor
) -> tuple[Callable[[Tensor], Tensor], Tensor | None]:
    """Estimate shared noise from the repeats of each stimulus. `means` is (stimuli, voxels).

    Returns the in-place map  x -> x - sum_k (1 - s_K² / s_k²) (x . v_k) v_k,  where v_k and s_k are the K leading
    singular vectors and values of the residuals, and each voxel's remaining noise variance, (voxels,).
    """
    groups = group_rows(train.trials.stimulus).values()
    repeats = [(row, stimulus, len(rows)) for stimulus, rows in enumerate(groups) for row in rows[1:]]
    component_count = min(NOISE_COMPONENTS, len(repeats) // 8, means.shape[1] // 16)
    if component_count < 2:
        return lambda values: values, None
    rows, stimuli, repeat_counts = map(list, zip(*sorted(repeats[:: -(-len(repeats) // NOISE_SAMPLES)])))
    residuals = layer.scale_voxels(train.read(rows)) - means[stimuli]
    residuals /= (1 - 1 / torch.tensor(repeat_counts)).sqrt()[:, None]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, singular_values, components = torch.svd_lowrank(residuals, component_count, niter=4)
    damping = (1 - (singular_values[-1] / singular_values) ** 2).nan_to_num(0)

    def remove_noise(values: Tensor) -> Tensor:
        return values.addmm_(values @ components * damping, components.T, alpha=-1)

    return remove_noise, remove_noise(residuals).square().mean(0)


def _compute_voxel_weights(means: Tensor, targets: Tensor, noise_variance: Tensor | None) -> Tensor:
    """(voxels,) the scale of each voxel in the ridge fit:  r * standard deviation / noise variance.

    r = m + shrinkage * (R² - m), where R² is the fraction of the voxel's variance that the leading targets explain,
    less its chance value, m is its mean over voxels, and shrinkage = 1 - sampling variance / variance of R².
    """
    count, variance = len(means), means.var(0)
    leading = targets[:, : max(1, min(TUNING_COMPONENTS, count // 8))]
    basis, singular_values, _ = torch.linalg.svd(leading - leading.mean(0), full_matrices=False)
    basis, mask = basis[:, singular_values > 1e-3 * singular_values[0]], variance > 1e-8 * variance.max()
    variance = variance[mask]
    explained = (basis.T @ means).square().sum(0)[mask] / (count * variance) - basis.shape[1] / count
    mean_explained = explained.mean().clamp(min=1e-4)
    sampling_variance = 2 * basis.shape[1] / count**2 + 4 * mean_explained / count
    shrinkage = (1 - sampling_variance / explained.var()).nan_to_num(0).clamp(0, 1)
    signal_fraction = mean_explained.lerp(explained, shrinkage).clamp(min=0.1 * mean_explained)
    noise = variance if noise_variance is None else noise_variance[mask].maximum(0.1 * variance)
    return means.new_zeros(len(mask)).masked_scatter(mask, signal_fraction * variance.sqrt() / noise)


def _fit_attention(patches: Tensor, whitener: Tensor) -> Tensor:
    """The subject's attention to each image patch, (stimuli, image patches), fitted without attention labels.

    attention = softmax(patches @ u). With A the attended mean patches and R the ridge model's `whitener`, u minimizes
    logdet(Aᵀ R Rᵀ A) - logdet(Aᵀ A): it makes A as predictable from the voxels as it can be.
    """
    patches = patches / patches.square().mean((0, 1)).sqrt().clamp(min=1e-6)
    leading = patches[..., :TUNING_COMPONENTS].contiguous()
    direction = torch.zeros(patches.shape[2], requires_grad=True)
    optimizer, jitter = torch.optim.Adam([direction], ATTENTION_LEARNING_RATE), 1e-4 * torch.eye(leading.shape[2])
    whitener = whitener / whitener.square().sum(0).mean().sqrt()
    with torch.enable_grad():
        for _ in range(ATTENTION_STEPS):
            attended = ((patches @ direction).softmax(1)[:, None] @ leading)[:, 0]
            attended = attended - attended.mean(0)
            unexplained = whitener.T @ attended
            loss = (unexplained.T @ unexplained + jitter).logdet() - (attended.T @ attended + jitter).logdet()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return (patches @ direction.detach()).softmax(1)
