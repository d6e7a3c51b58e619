"""Entropic optimal transport with a dustbin: the paper's semantic masking (equations 1 to 3)."""

from typing import NamedTuple

import torch
from torch import Tensor

# Replaces log(0). A true -inf would put NaN in the gradients of padded elements.
LOG_ZERO = -1e9


class Transport(NamedTuple):
    plan: Tensor  # (trials, rows, elements), dustbins dropped
    marginal_error: Tensor  # (trials,) largest relative error of a row's mass
    iterations: int


def solve_dustbin_transport(
    cost: Tensor,
    dustbin_cost: Tensor,
    mask: Tensor | None = None,
    epsilon: float = 1.0,
    max_iterations: int = 100,
    tolerance: float = 1e-4,
) -> Transport:
    """Solve  min <G, C*> - epsilon H(G)  where C* is `cost` with a row and a column of `dustbin_cost` added.

    Each row and each real element has mass 1, and each dustbin has the total mass of the other side.
    The solver works in the log domain, in at least float32, and is differentiable.

    Args:
        cost: (trials, rows, elements)
        dustbin_cost: a scalar
        mask: (trials, elements), False at padding, which gets exactly no mass
    """
    trials, rows, elements = cost.shape
    cost = cost.to(torch.promote_types(cost.dtype, torch.float32))
    if mask is None:
        mask = cost.new_ones(trials, elements, dtype=torch.bool)
    dustbin = dustbin_cost.to(cost.dtype)
    cost = torch.cat([cost.masked_fill(~mask[:, None], 0), dustbin.expand(trials, 1, elements)], 1)
    scores = -torch.cat([cost, dustbin.expand(trials, rows + 1, 1)], 2) / epsilon

    row_mass = torch.cat([cost.new_ones(trials, rows), mask.sum(1, keepdim=True)], 1).log().clamp(min=LOG_ZERO)
    column_mass = torch.cat([mask, cost.new_full((trials, 1), rows)], 1).log().clamp(min=LOG_ZERO)

    u = row_mass - (scores + column_mass[:, None]).logsumexp(2)
    for iteration in range(1, max_iterations + 1):
        v = column_mass - (scores + u[:, :, None]).logsumexp(1)
        previous, u = u, row_mass - (scores + v[:, None]).logsumexp(2)
        error = (u - previous).detach().abs().amax(1)
        # Reading the error synchronizes the device, so do it on every fourth iteration only.
        if iteration % 4 == 0 and error.max() < tolerance:
            break

    plan = (scores + previous[:, :, None] + v[:, None]).exp()[:, :-1, :-1]
    return Transport(plan, error, iteration)


def compute_row_entropy(plan: Tensor) -> Tensor:
    """Return the mean entropy of the rows in nats, (trials,). Its exponential is the number of elements per row."""
    probabilities = plan / plan.sum(2, keepdim=True).clamp(min=1e-30)
    return torch.special.entr(probabilities).sum(2).mean(1)


def compute_kept_mass(plan: Tensor) -> Tensor:
    """Return the fraction of the rows' mass that does not go to the dustbin, (trials,)."""
    return plan.sum(2).mean(1)
