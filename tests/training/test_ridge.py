import numpy as np
import pytest
import torch

from dataset_scripts.lazy_array import LazyArray
from dataset_scripts.store import Trials, Voxels
from modeling_yomind import YoMindConfig, YoMindProcessor
from modeling_yomind.input_layers import RidgeInput
from yomind.core.ridge import Ridge, solve_ridge
from yomind.core.trials import CorrectedTrials
from yomind.training.language import load_language_model
from yomind.training.patches import build_voxel_patches
from yomind.training.ridge_input import fit_ridge_input
from yomind.training.subjects import Subject, fit_voxels
from yomind.training.target_pca import StimulusSummaries

NSD = {"early": 5917, "midventral": 986, "ventral": 7604, "midlateral": 834, "lateral": 7799, "midparietal": 950}
NSD["parietal"] = 3548


def build_voxels(counts):
    return Voxels([name for name, count in counts.items() for _ in range(count)])


def solve_normal_equations(x, y, covariates, penalty):
    """Ridge by the normal equations, with no penalty on the covariates."""
    design = torch.cat([x, covariates], 1)
    penalties = torch.cat([torch.full((x.shape[1],), penalty), torch.zeros(covariates.shape[1])])
    return torch.linalg.solve(design.T @ design + penalties.diag(), design.T @ y)


@pytest.mark.parametrize("voxels", [6, 50])
def test_leave_one_out_error_equals_that_of_a_refit(voxels):
    torch.manual_seed(0)
    x, covariates = torch.randn(20, voxels).double(), torch.eye(2).repeat(10, 1).double()
    y = x[:, :3] + torch.randn(20, 3)
    ridge = Ridge(x.clone(), covariates)
    fit = ridge.fit(y)
    torch.testing.assert_close(
        fit.weights, solve_normal_equations(x, y, covariates, fit.penalty)[:voxels], atol=1e-5, rtol=0
    )
    for index in (0, 7):
        mask = torch.arange(20) != index
        refit = solve_normal_equations(x[mask], y[mask], covariates[mask], fit.penalty)
        error = y[index] - torch.cat([x, covariates], 1)[index] @ refit
        torch.testing.assert_close(fit.held_out_error[index], error, atol=1e-5, rtol=0)
    weights = solve_ridge(x.clone(), y, covariates, fit.penalty / ridge.mean_eigenvalue)
    torch.testing.assert_close(weights, fit.weights, atol=1e-5, rtol=0)


def fit_simulated(targets, signal, patches=None):
    """Fit an input layer to two noisy trials of each row of `signal`, in drifting sessions."""
    count, voxel_count = signal.shape
    stimuli = torch.randperm(2 * count) % count
    session = torch.arange(2 * count) // 100
    fmri = signal[stimuli] + torch.randn(2 * count, voxel_count) + 2 * torch.randn(count, voxel_count)[session]
    trials = Trials(
        [str(n) for n in stimuli.tolist()], [str(n) for n in session.tolist()], LazyArray.from_array(fmri.numpy())
    )
    voxels = build_voxels({"all": voxel_count})
    subject = Subject("s", voxels, build_voxel_patches(voxels, 2, "even"), trials, trials)
    config = YoMindConfig(input_layer="ridge", voxel_scaling="standard", feature_width=targets.shape[1])
    layer = RidgeInput(config, subject.build_record({"bank_stimuli": 0, "seen_hashes": 0, "max_caption_tokens": 1}, 0))
    processor = YoMindProcessor(load_language_model("random", [["a"]]).tokenizer)
    train = CorrectedTrials("s", trials, processor)
    summary_indices = torch.tensor([int(name) for name in train.index_stimuli()[0]])
    with torch.no_grad():
        fit_voxels(subject, layer, processor)
        summaries = StimulusSummaries(targets, torch.zeros(count, 0, 0) if patches is None else patches)
        return layer, fit_ridge_input(layer, train, summary_indices, summaries).float().sum(1), stimuli


def correlate(a, b):
    return float(np.corrcoef(a.detach().flatten(), b.flatten())[0, 1])


@pytest.mark.parametrize("amplitude", [0, 0.04])
def test_training_features_are_no_better_than_new_trials(amplitude):
    correlations = []
    for seed in range(10):
        torch.manual_seed(seed)
        targets, tuning = torch.randn(600, 6), amplitude * torch.randn(6, 900)
        layer, features, stimuli = fit_simulated(targets[:200], targets[:200] @ tuning)
        predictions = layer(targets[200:] @ tuning + torch.randn(400, 900) + layer.mean).sum(1)
        correlations.append([correlate(features, targets[stimuli]), correlate(predictions, targets[200:])])
    held_out, new = np.mean(correlations, 0)
    assert new > 0.5 or not amplitude
    assert new - 0.08 < held_out < new + 0.02  # a fold's fit has a sixth fewer stimuli


def test_noise_has_no_signal_fraction_at_any_scale():
    torch.manual_seed(0)
    targets, tuning = torch.randn(300, 24), 0.1 * torch.randn(24, 600)
    layer = fit_simulated(targets, targets @ tuning)[0].requires_grad_(False)
    assert layer.compute_signal_fraction(torch.randn(50, 24) @ tuning + torch.randn(50, 600) + layer.mean).mean() > 0.5
    for scale in (0.01, 1, 100):
        assert layer.compute_signal_fraction(scale * torch.randn(50, 600) + layer.mean).mean() < 0.05


def test_white_noise_has_less_signal_fraction_than_a_weak_signal_in_smooth_noise():
    torch.manual_seed(0)
    targets, tuning = torch.randn(400, 3), 0.05 * torch.randn(3, 200)
    layer = fit_simulated(targets[:300], targets[:300] @ tuning)[0].requires_grad_(False)
    smooth = 3 * torch.randn(100, 4).repeat_interleave(50, dim=1)
    real = targets[300:] @ tuning + torch.randn(100, 200) + smooth
    white = real.std() * torch.randn(100, 200)
    assert (
        layer.compute_signal_fraction(real + layer.mean).mean()
        > 2 * layer.compute_signal_fraction(white + layer.mean).mean()
    )


def test_attention_is_recovered_without_labels():
    torch.manual_seed(0)
    patches = torch.randn(400, 9, 5)
    attended = ((patches[..., 0]).softmax(1)[:, None] @ patches)[:, 0]
    _, features, stimuli = fit_simulated(patches.mean(1), attended @ torch.randn(5, 200), patches)
    assert correlate(features[:, 1:], attended[stimuli, 1:]) > 0.9 > correlate(patches.mean(1)[:, 1:], attended[:, 1:])


def test_patch_sizes_match_the_paper():
    patches = build_voxel_patches(build_voxels(NSD), 8, "region", split_first=["early"])
    assert patches.sizes == [2959, 2958, 986, 7604, 834, 7799, 950, 3548]
    assert patches.names[:3] == ["early", "early", "midventral"]
    assert set(build_voxel_patches(build_voxels(NSD), 8, "even").sizes) == {3454, 3455}
    assert sum(build_voxel_patches(build_voxels(NSD), 8, "region", ["Ventral", "midventral"]).sizes) == 8590


@pytest.mark.parametrize("patching", ["region", "even"])
@pytest.mark.parametrize("count", [1, 2, 3, 5, 11, 12])
def test_any_number_of_patches_uses_each_voxel_once(patching, count):
    patches = build_voxel_patches(Voxels(list("abcabcaaaaac")), count, patching, split_first=["b"])
    assert sorted(patches.order) == list(range(12))
    assert len(patches.sizes) == count and min(patches.sizes) >= 1
