import torch
import torch.nn.functional as F

from tests.model.builders import build_tiny_model, draw_trials
from yomind.training.transfer import apply_correction, compute_covariance_correction


def sample_keys(count, scale, seed):
    return F.normalize(torch.randn(count, 32, generator=torch.Generator().manual_seed(seed)) * scale, dim=1)


def test_correction_moves_a_sample_to_bank_covariance_and_preserves_other_stimuli():
    scale = torch.linspace(1, 3, 32)
    bank_keys, sample, other = (
        sample_keys(5000, scale, 0),
        sample_keys(60, scale, 1),
        sample_keys(60, 1.0 * (scale < 1.1), 2),
    )
    moments, expected = (rows.T @ rows / len(rows) for rows in (sample, bank_keys))
    assert (moments @ compute_covariance_correction(sample, bank_keys) - expected).norm() < 0.75 * (
        moments - expected
    ).norm()
    torch.testing.assert_close(other @ compute_covariance_correction(other, bank_keys), other, atol=0.05, rtol=0)
    torch.testing.assert_close(compute_covariance_correction(bank_keys, bank_keys), torch.eye(32), atol=1e-5, rtol=0)


@torch.no_grad()
def test_correction_changes_layer_and_training_features_equally():
    layer, fmri = build_tiny_model(True).get_subject_input("ann"), draw_trials("ann", 50)
    layer.ridge *= 0.25 / layer(fmri).sum(1).square().mean().sqrt()
    layer.offset.normal_()
    features = apply_correction(layer, layer(fmri), torch.linalg.qr(torch.randn(16, 16)).Q)
    torch.testing.assert_close(features, layer(fmri))
    torch.testing.assert_close((features.sum(1) - layer.offset).square().mean().sqrt(), torch.tensor(0.5))
