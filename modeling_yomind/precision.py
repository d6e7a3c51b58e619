"""bfloat16 where the hardware makes it fast. Elsewhere it is emulated, and several times slower than float32."""

import copy
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .decoder import Decoder

# Below this width, the matrix products are too small for bfloat16 to be faster.
MIN_BFLOAT16_WIDTH = 512
# With fewer trials, torch selects other kernels, which round a trial differently than in a batch.
MIN_BFLOAT16_TRIALS = 3
_copies: WeakKeyDictionary[nn.Module, tuple[Tensor, nn.Module]] = WeakKeyDictionary()


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return any(features.get(name) for name in ("amx_bf16", "avx512_bf16"))


def should_generate_in_bfloat16(model: PreTrainedModel) -> bool:
    """Only on a CPU: a GPU selects its kernels by batch size, so a row's caption would depend on the others."""
    config, device = model.config, model.device
    return (
        config.bfloat16_generation
        and config.decoder_width >= MIN_BFLOAT16_WIDTH
        and model.dtype == torch.float32
        and device.type == "cpu"
        and has_fast_bfloat16(device)
        # peft switches its adapters on and off in place, which a copy would miss.
        and not any(hasattr(module, "disable_adapters") for module in model.modules() if module is not model)
    )


def build_bfloat16_weights(module: nn.Module) -> dict[Tensor, Tensor]:
    """New values for the parameters that autocast would convert at every call. Norms and sums stay in float32."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    weights: dict[Tensor, Tensor] = {p: p.data.bfloat16() for layer in layers for p in layer.parameters()}
    if isinstance(module, Decoder):
        # GPT-2's logits lie near -100, where bfloat16 has steps of 0.5. Moving the mean token into the positions
        # brings them near 0, and changes neither the inputs nor the probabilities.
        tokens, positions = module.tokens.weight, module.positions.weight
        mean = tokens.data.mean(0)
        weights |= {tokens: (tokens.data - mean).bfloat16(), positions: positions.data + mean}
    return weights


def _compute_checksums(module: nn.Module) -> Tensor:
    """A weighted sum of each row of each parameter. Version counters miss writes through `.data`."""
    rows = [parameter.data.reshape(-1, parameter.shape[-1]) for parameter in module.parameters()]
    with torch.autocast("cpu", enabled=False):
        return torch.cat([matrix @ torch.arange(matrix.shape[1]).cos().add(2).to(matrix) for matrix in rows])


def get_bfloat16_copy[Module: nn.Module](module: Module) -> Module:
    """Return a copy to call under autocast. It is cached until any weight changes."""
    checksums = _compute_checksums(module)
    if module not in _copies or not torch.equal(_copies[module][0], checksums):
        memo = {id(old): nn.Parameter(new, requires_grad=False) for old, new in build_bfloat16_weights(module).items()}
        _copies[module] = checksums, copy.deepcopy(module, memo).eval()
    return _copies[module][1]  # type: ignore[return-value]  # a copy has the class of its key
