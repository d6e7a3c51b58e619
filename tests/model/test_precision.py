"""bfloat16 against float32, on a decoder whose logits lie far from zero as GPT-2's do."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model

from modeling_yomind import decoder, precision
from tests.model.builders import build_tiny_model, draw_trials, strip_special_tokens
from yomind.training.trainer import cast_frozen_weights

CPU = torch.cpu.get_capabilities()


@pytest.fixture(autouse=True)
def force_bfloat16(monkeypatch):
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda device: True)
    monkeypatch.setattr(precision, "MIN_BFLOAT16_WIDTH", 0)


def build_offset_model(**changes):
    model = build_tiny_model(**changes)
    model.decoder.tokens.weight.data[:, 0] += 30
    model.decoder.positions.weight.data[:, 0] -= 30
    model.decoder.norm.bias.data[0] -= 6
    return model


@pytest.mark.parametrize("options", [{}, {"num_beams": 1, "repetition_penalty": 1.01}], ids=str)
def test_bfloat16_captions_match_float32_except_near_ties(options):
    model, exact, fmri = build_offset_model(), build_offset_model(bfloat16_generation=False), draw_trials("ann", 100)
    fast, expected = (strip_special_tokens(each.generate(fmri, "ann", **options)) for each in (model, exact))
    assert sum(a == b for a, b in zip(fast, expected)) >= 90 and len(set(map(str, expected))) > 2
    assert model.dtype == torch.float32


def test_batch_changes_a_trial_only_by_rounding():
    model = build_tiny_model(
        decoder_width=768, decoder_layers=2, decoder_heads=12, cross_head_width=48, prompt_tokens=[]
    )
    fmri, states = draw_trials("ann", 30), []
    precision.get_bfloat16_copy(model.decoder).register_forward_hook(
        lambda module, inputs, output: states.append(output)
    )
    for rows in (fmri, *fmri):
        model.generate(rows, "ann", max_new_tokens=1)
    batched, single = states[0], torch.stack([output[0] for output in states[1:]])
    distance_between_trials = (batched - batched.roll(1, 0)).norm(dim=1).mean()
    assert (single - batched).norm(dim=1).max() < 0.25 * distance_between_trials
    if CPU.get("avx512_bf16") and not CPU.get("amx_bf16"):  # these kernels round identically at every batch size
        assert torch.equal(single, batched)


def test_bfloat16_logits_match_float32():
    options = {"num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
    models = build_offset_model(), build_offset_model(bfloat16_generation=False)
    fast, expected = (model.generate(draw_trials("ann"), "ann", **options).logits[0] for model in models)
    assert expected.abs().mean() > 50
    torch.testing.assert_close(fast.softmax(1), expected.softmax(1), atol=0.03, rtol=0)
    torch.testing.assert_close(fast, expected, atol=2, rtol=0)


def test_bfloat16_copy_is_rebuilt_after_load_state_dict():
    model, other, fmri = build_tiny_model(), build_tiny_model(seed=5), draw_trials("ann", 20)
    before = strip_special_tokens(model.generate(fmri, "ann"))
    model.load_state_dict(other.state_dict())
    assert (
        before != strip_special_tokens(model.generate(fmri, "ann")) == strip_special_tokens(other.generate(fmri, "ann"))
    )


def test_peft_adapters_switch_and_merge():
    model, fmri = build_tiny_model(), draw_trials("ann", 40)
    before = strip_special_tokens(model.generate(fmri, "ann"))
    tuned = get_peft_model(model, LoraConfig(r=4, lora_alpha=64, target_modules=["mlp_out"], init_lora_weights=False))

    def count_unchanged_captions(each):
        return sum(a == b for a, b in zip(strip_special_tokens(each.generate(fmri, "ann")), before))

    assert count_unchanged_captions(tuned) < 20
    with tuned.disable_adapter():
        assert count_unchanged_captions(tuned) >= 34
    assert count_unchanged_captions(tuned.merge_and_unload()) < 20


def test_bfloat16_copy_handles_data_writes_and_inference_mode():
    model, fmri = build_tiny_model(), draw_trials("ann", 20)
    before = strip_special_tokens(model.generate(fmri, "ann"))
    with torch.inference_mode():
        assert strip_special_tokens(build_tiny_model().generate(fmri, "ann")) == before
    model.decoder.norm.weight.data.neg_()
    assert strip_special_tokens(model.generate(fmri, "ann")) != before


def test_bfloat16_copy_is_rebuilt_after_any_weight_edit():
    decoder = build_tiny_model().decoder
    for index in range(0, 256, 15):
        precision.get_bfloat16_copy(decoder)
        decoder.blocks[1].attention_out.weight.data.view(-1)[index] = 0
        assert precision.get_bfloat16_copy(decoder).blocks[1].attention_out.weight.view(-1)[index] == 0


def test_threads_do_not_share_memory():
    model, batches = build_tiny_model(), [draw_trials("ann", 30, seed) for seed in range(8)]
    expected = [strip_special_tokens(model.generate(fmri, "ann")) for fmri in batches]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda fmri: strip_special_tokens(model.generate(fmri, "ann")), batches)) == expected


def test_bfloat16_training_matches_float32_loss_and_restores_weights():
    model, labels = build_offset_model(), torch.randint(16, (40, 3))
    expected = model(draw_trials("ann", 40), "ann", labels=labels).caption_losses
    with cast_frozen_weights(model, True), torch.autocast("cpu", torch.bfloat16):
        losses = model(draw_trials("ann", 40), "ann", labels=labels).caption_losses
    torch.testing.assert_close(losses, expected, atol=0.06, rtol=0)
    torch.testing.assert_close(model.state_dict(), build_offset_model().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("block_bytes", [1, 200, 10**6])
def test_blocked_cross_entropy_matches_torch_loss_and_gradients(block_bytes, monkeypatch):
    monkeypatch.setattr(decoder, "LOGITS_BYTES", block_bytes)
    inputs, targets = [torch.randn(rows, 4, requires_grad=True) for rows in (7, 11)], torch.randint(11, (7,))
    actual, expected = (
        decoder.compute_cross_entropies(*inputs, targets),
        F.cross_entropy(F.linear(*inputs), targets, reduction="none"),
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(losses.sum(), inputs) for losses in (actual, expected)))
