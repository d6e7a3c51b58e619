"""Yo'Mind: captions from fMRI. Each public function is imported on first use, so that scoring never loads torch."""

import importlib
from collections.abc import Callable

__version__ = "0.2.0"

FUNCTION_MODULES = {
    "ablate": "yomind.ablation.run",
    "adapt": "yomind.training.adaptation",
    "caption": "yomind.trained_models.captioning",
    "compute_brain_maps": "yomind.brain_maps.run",
    "cross_validate_model": "yomind.cross_validation.run",
    "describe": "yomind.semantics.description",
    "evaluate": "yomind.evaluation.run",
    "explain": "yomind.transport_maps.run",
    "hold_out_clusters": "yomind.semantics.clusters",
    "prepare": "dataset_scripts.prepare",
    "prepare_arrays": "dataset_scripts.sources.arrays",
    "reconstruct": "yomind.reconstruction.run",
    "run_demo": "yomind.demo.run",
    "score": "yomind.evaluation.scoring",
    "train": "yomind.training.run",
}
__all__ = list(FUNCTION_MODULES)


def __getattr__(name: str) -> Callable:
    if name not in FUNCTION_MODULES:
        raise AttributeError(f"module 'yomind' has no attribute {name!r}")
    return getattr(importlib.import_module(FUNCTION_MODULES[name]), name)
