import numpy as np
import ot
import pytest
import torch
import torch.nn.functional as F

from modeling_yomind.alignment import ALIGNMENTS, get_alignment_label
from modeling_yomind.semantic_space import PATCH, TEXT, WORD
from modeling_yomind.transport import compute_kept_mass, compute_row_entropy, solve_dustbin_transport
from tests.model.builders import build_tiny_model, draw_trials


def draw_costs(*shape, seed=0):
    return torch.rand(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("epsilon", "dustbin"), [(1.0, 0.0), (0.1, 0.5), (0.03, 0.9)])
def test_plan_agrees_with_pot(epsilon, dustbin):
    cost = draw_costs(3, 4, 7)
    solution = solve_dustbin_transport(cost, torch.tensor(dustbin, dtype=cost.dtype), None, epsilon, 20_000, 1e-10)
    for trial_cost, plan in zip(cost.numpy(), solution.plan.numpy()):
        augmented = np.pad(trial_cost, (0, 1), constant_values=dustbin)
        rows, columns = np.r_[np.ones(4), 7], np.r_[np.ones(7), 4]
        expected = ot.sinkhorn(rows, columns, augmented, epsilon, "sinkhorn_log", numItermax=20_000, stopThr=1e-11)
        np.testing.assert_allclose(plan, expected[:-1, :-1], atol=1e-7)
    assert solution.marginal_error.max() < 1e-9
    assert solution.plan.sum(1).max() <= 1 + 1e-8 and solution.plan.sum(2).max() <= 1 + 1e-8


def test_gradients_match_finite_differences():
    mask = torch.tensor([[True] * 5, [True] * 3 + [False] * 2])
    inputs = draw_costs(2, 3, 5).requires_grad_(), torch.tensor(0.4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda c, d: solve_dustbin_transport(c, d, mask, 0.3, 20, 0).plan, inputs)


def test_padding_gets_exactly_no_mass_and_changes_nothing():
    cost, dustbin = draw_costs(1, 3, 4).float(), torch.tensor(0.5)
    padded = F.pad(cost, (0, 3), value=torch.nan).requires_grad_()
    plan = solve_dustbin_transport(padded, dustbin, torch.arange(7)[None] < 4, 0.1).plan
    assert (plan[..., 4:] == 0).all()
    torch.testing.assert_close(plan[..., :4], solve_dustbin_transport(cost, dustbin, None, 0.1).plan)
    plan.square().sum().backward()
    assert padded.grad.isfinite().all() and (padded.grad[..., 4:] == 0).all()


def test_diagnostics_of_a_flat_plan():
    solution = solve_dustbin_transport(torch.zeros(1, 2, 6), torch.tensor(0.0))
    assert compute_row_entropy(solution.plan).exp().item() == pytest.approx(6)
    assert compute_kept_mass(solution.plan).item() == pytest.approx(6 / 8)  # the product of the marginals
    assert solution.iterations < 10


def test_alignment_is_equation_4_and_stays_in_float32_under_autocast():
    alignment = build_tiny_model().alignment
    states, elements, mask = torch.randn(2, 3, 16), torch.randn(2, 6, 8), torch.ones(2, 6, dtype=torch.bool)
    loss, _ = alignment(None, states, elements, mask, None)
    r, s = F.normalize(alignment.to_clip(states), dim=2), F.normalize(elements, dim=2)
    plan = solve_dustbin_transport(1 - r @ s.mT, alignment.dustbin).plan
    torch.testing.assert_close(loss, sum((r[n, i] - plan[n, i] @ s[n]).square().sum() for n, i in np.ndindex(2, 3)) / 2)
    with torch.autocast("cpu", torch.bfloat16):
        mixed_loss, mixed_plan = alignment(None, states, elements, mask, None)
    assert mixed_plan.dtype == mixed_loss.dtype == torch.float32
    torch.testing.assert_close(mixed_plan, plan, atol=5e-3, rtol=0)


@pytest.mark.parametrize(("part", "sign", "first_element"), [(PATCH, 1, 0), (TEXT, -1, 0), (WORD, 1, 4)])
def test_ridge_plan_finds_planted_attention(part, sign, first_element):
    """Trial n predicts element n of one modality. An attended image patch is opposite to the predicted text."""
    alignment = build_tiny_model(True, epsilon=0.03, initial_dustbin_cost=0.65).alignment
    alignment.space.readout.zero_()[part, :8] = torch.eye(8)
    elements = torch.linalg.qr(torch.randn(4, 8, 8)).Q  # 4 image patches, then 4 words
    attended = first_element + torch.arange(4)
    signal = F.pad(sign * elements[torch.arange(4), attended], (0, 8))[:, None]
    noise = 0.05 * torch.randn(4, 2, 16)

    def compute_attended_mass(features):
        _, plan = alignment(features, torch.randn(4, 3, 16), elements, torch.ones(4, 8, dtype=torch.bool), None)
        return plan.sum(1)[torch.arange(4), attended]

    assert compute_attended_mass(signal + noise).min() > 0.9
    assert compute_attended_mass(-signal + noise).max() < 0.01


@pytest.mark.parametrize("input_layer", ["learned", "ridge"])
@pytest.mark.parametrize("name", dict.fromkeys(name for name, _ in ALIGNMENTS))
def test_every_alignment_returns_a_plan_and_trains_the_encoder(name, input_layer):
    model = build_tiny_model(input_layer == "ridge", alignment=name)
    output = model(draw_trials("ann", 2), "ann", elements=torch.randn(2, 6, 8), clip_embedding=torch.randn(2, 8))
    assert output.plan.shape == (2, 3, 6) and model.alignment.label == get_alignment_label(name, input_layer)
    assert (model.semantic_embedding(draw_trials("ann"), "ann") is None) == ((name, input_layer) == ("none", "learned"))
    if name == "none":
        assert output.loss == 0
    else:
        assert torch.autograd.grad(output.loss, model.encoder.norm.weight)[0].any()


def test_labels_are_unique_and_unknown_alignment_fails():
    assert len({variant.label for variant in ALIGNMENTS.values()}) == len(ALIGNMENTS)
    with pytest.raises(ValueError, match="alignment is 'unifrom'"):
        get_alignment_label("unifrom", "ridge")


def test_top_k_target_does_not_collapse_with_its_transform():
    alignment = build_tiny_model(alignment="top_k", top_k_elements=6).alignment
    for parameter in alignment.transform.parameters():
        parameter.data.zero_()
    tokens, elements, mask = torch.zeros(2, 3, 8), torch.randn(2, 6, 8), torch.ones(2, 6, dtype=torch.bool)
    loss, _ = alignment.align(tokens, tokens, elements, mask, torch.randn(2, 8))
    assert loss.item() == pytest.approx(10 * elements.mean(1).square().mean().item())


def test_top_k_selects_k_unmasked_elements():
    alignment = build_tiny_model(alignment="top_k", top_k_elements=3).alignment
    mask = torch.tensor([[True] * 6, [True] * 2 + [False] * 4])
    plan = alignment(None, torch.randn(2, 3, 16), torch.randn(2, 6, 8), mask, torch.randn(2, 8))[1][:, 0]
    assert (plan > 0).sum(1).tolist() == [3, 2]
    assert (plan[~mask] == 0).all()
