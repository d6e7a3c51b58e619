"""Ridge regression in kernel form, with closed-form leave-one-out predictions."""

from typing import NamedTuple

import torch
from torch import Tensor

MAX_SAMPLES = 20_000
PENALTIES = torch.logspace(-2, 2.5, 19)  # relative to the kernel's mean eigenvalue


class RidgeFit(NamedTuple):
    weights: Tensor  # (voxels, targets)
    penalty: float
    held_out_error: Tensor  # (samples, targets): each target minus its prediction from all other samples


def _compute_gram(rows: Tensor) -> Tensor:
    """Return `rows @ rows.T` by NumPy, which computes only half of a symmetric product."""
    values = rows.numpy()
    return torch.from_numpy(values @ values.T)


def _remove_covariates(samples: Tensor, covariates: Tensor | None) -> Tensor:
    """Project the covariates out of `samples` in place, and return their orthonormal basis, (samples, rank)."""
    if covariates is None or covariates.any(0).sum() > len(samples) / 2:
        covariates = samples.new_ones(len(samples), 1)
    basis, singular_values, _ = torch.linalg.svd(covariates.to(samples), full_matrices=False)
    basis = basis[:, singular_values > 1e-4 * singular_values[0]]
    samples.addmm_(basis, basis.T @ samples, alpha=-1)
    return basis


def solve_ridge(samples: Tensor, targets: Tensor, covariates: Tensor | None, relative_penalty: float) -> Tensor:
    """Return the weights of `Ridge`, (voxels, targets), for a known penalty, by Cholesky. Modifies `samples`."""
    _remove_covariates(samples, covariates)
    is_wide = samples.shape[1] > len(samples)
    gram = _compute_gram(samples if is_wide else samples.T)
    gram.diagonal().add_(relative_penalty * float(gram.trace()) / len(samples) or 1.0)
    factor = torch.linalg.cholesky(gram)
    return samples.T @ targets.cholesky_solve(factor) if is_wide else (samples.T @ targets).cholesky_solve(factor)


class Ridge:
    """min |Y - X W - C B|² + penalty |W|²  for many Y, from one eigendecomposition of X Xᵀ.

    The covariates C are not penalized. They must span whatever X was centered by: a centered sample is minus the sum
    of the others, so leaving it out would otherwise not remove it.

    Args:
        samples: X, (samples, voxels). It is changed in place, to save memory.
        covariates: C, (samples, n); a constant by default
    """

    def __init__(self, samples: Tensor, covariates: Tensor | None = None) -> None:
        count = len(samples)
        if not 3 <= count <= MAX_SAMPLES:
            raise ValueError(f"Ridge takes 3 to {MAX_SAMPLES:,} training stimuli per subject, but got {count:,}.")
        basis = _remove_covariates(samples, covariates)
        self.samples = samples
        kernel = _compute_gram(samples)
        self.mean_eigenvalue = float(kernel.diagonal().mean())
        if self.mean_eigenvalue == 0:
            raise ValueError("The voxels are the same for every training stimulus, so ridge cannot be fitted.")
        # The covariates' directions get a negative eigenvalue, which separates them from the kernel's.
        values, vectors = torch.linalg.eigh(kernel.addmm_(basis, basis.T, alpha=-self.mean_eigenvalue))
        self.values, self.vectors = values[basis.shape[1] :].clamp(min=0), vectors[:, basis.shape[1] :]

    def fit(self, targets: Tensor) -> RidgeFit:
        """Fit (samples, targets) with the penalty that has the least leave-one-out error."""
        rotated = self.vectors.T @ targets
        spectra = 1 / (self.values[:, None] + self.mean_eigenvalue * PENALTIES.to(self.values))
        diagonals = (self.vectors.square() @ spectra).clamp(min=1e-6 * spectra.min())

        def solve_dual(index: int) -> tuple[Tensor, Tensor]:
            dual = self.vectors @ (spectra[:, index, None] * rotated)
            return dual, dual / diagonals[:, index, None]

        best = min(range(len(PENALTIES)), key=lambda index: float(solve_dual(index)[1].square().mean()))
        dual, error = solve_dual(best)
        return RidgeFit(self.samples.T @ dual, self.mean_eigenvalue * float(PENALTIES[best]), error)

    def compute_whitener(self, penalty: float) -> Tensor:
        """Return a square root R of the inverse penalized kernel, R Rᵀ: (samples, degrees of freedom)."""
        return self.vectors * (self.values + penalty).rsqrt()
