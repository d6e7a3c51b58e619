"""Tiny untrained models."""

import torch

from modeling_yomind import YoMindConfig, YoMindModel
from yomind.training.initialization import compute_bank_sizes, fill_bank

VOXELS = {"ann": 20, "bob": 26}
CAPTIONS = [[[1, 2, 3, 4], [1, 2, 5]], [[1, 6, 7, 8, 9]], [[1, 2, 3, 9, 10], [11, 6, 7]], [[12, 13, 2, 3]]]


def build_subject_record(name, sizes, bank_size=0):
    return {
        "name": name,
        "voxels": sum(sizes),
        "patch_sizes": sizes,
        "patch_names": ["all"] * len(sizes),
        "fingerprint": "",
        "grid": None,
        "affine": None,
        "units": "",
        "known_stimuli": bank_size,
        "seen_hashes": 0,
        "max_caption_tokens": 7,
        "adapter_rank": 0,
    }


def perturb_weights(model):
    """Make every weight large enough for every module and the input to affect the output."""
    for name, parameter in model.named_parameters():
        is_bias = parameter.ndim < 2 or name.endswith(("positions.weight", "wpe.weight"))
        parameter.data += (0.05 if is_bias else 0.3) * torch.randn_like(parameter)


def build_tiny_model(consensus=False, seed=0, bank=CAPTIONS, **changes):
    subjects = [build_subject_record(name, [8, count - 8], len(CAPTIONS) * consensus) for name, count in VOXELS.items()]
    values = {"subjects": subjects, "num_patches": 2, "feature_width": 16, "encoder_width": 16, "encoder_layers": 1}
    values |= {"encoder_heads": 2, "clip_width": 8, "image_grid": 2, "vocab_size": 16, "max_positions": 32}
    values |= {"decoder_width": 16, "decoder_layers": 2, "decoder_heads": 2, "end_token": 0}
    values |= {"prompt_tokens": [14, 15]}
    if consensus:
        values |= {"consensus": True, "input_layer": "ridge", "voxel_scaling": "standard", **compute_bank_sizes(bank)}
    torch.manual_seed(seed)
    model = YoMindModel(YoMindConfig(**values | changes)).eval()
    perturb_weights(model)
    for layer in model.inputs:
        next(p for p in layer.parameters() if p.ndim == 2).data *= 5
    if consensus:
        fill_bank(model.bank, bank)
        model.bank.keys.copy_(torch.nn.functional.normalize(torch.randn_like(model.bank.keys), dim=1))
        model.alignment.space.readout.normal_()
    return model


def draw_trials(subject, count=6, seed=1):
    return torch.randn(count, VOXELS[subject], generator=torch.Generator().manual_seed(seed))


def strip_special_tokens(ids):
    """Token lists without start, end or padding."""
    return [[token for token in row if token] for row in ids.tolist()]
