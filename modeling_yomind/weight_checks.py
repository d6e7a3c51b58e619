"""Checks of a model's weights for states in which it would compute wrong values without an error."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn


def require_single_device(model: nn.Module) -> None:
    """Refuse offloaded or sharded weights. Offloading loads a weight only while its module's `forward` runs."""
    devices = {str(tensor.device) for tensor in (*model.parameters(), *model.buffers())}
    if len(devices) > 1 or "meta" in devices:
        raise ValueError(
            f"The model's weights are on {', '.join(sorted(devices))} ('meta' means offloaded), but Yo'Mind needs "
            "them all on one device. Load it without device_map, or with one device, such as device_map='cpu'."
        )


def find_invalid_weights(state: dict[str, Tensor]) -> Iterator[str]:
    """Yield the keys of a state dict whose values no training gives, as when part of a file was filled with zeros."""
    for key, values in state.items():
        match key.split("."):
            case ["bank", "counts"] if not values.all():
                yield key
            case ["bank", "lengths"] if values.sum() != len(state["bank.tokens"]):
                yield key
            case ["inputs", _, "order"] if len(values.unique()) < len(values):
                yield key
            case ["inputs", _, "statistics"] if not (values.view(torch.float32)[1] > 0).any():
                yield key
            case ["encoder" | "decoder", "norm" | "positions" | "tokens", "weight"] if not values.any():
                yield key
