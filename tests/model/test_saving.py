import inspect
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import yomind
from hub_configs import list_preset_names, load_preset
from modeling_yomind import YoMindConfig, YoMindModel
from modeling_yomind.input_layers import LearnedInput
from tests.model.builders import build_subject_record, build_tiny_model, draw_trials
from tests.test_released_formats import FIXTURES

# Run where this project cannot be imported.
REMOTE_CODE_SCRIPT = """
import json, sys
sys.modules.update(dict.fromkeys(["yomind", "modeling_yomind", "dataset_scripts", "hub_configs", "open_clip"]))
import numpy as np
from transformers import AutoModel, AutoProcessor, pipeline
run, path, copy = sys.argv[1:]
model = AutoModel.from_pretrained(run, trust_remote_code=True)
processor = AutoProcessor.from_pretrained(run, trust_remote_code=True)
ids = model.generate(**processor(np.load(path), subject="sim02"))
model.save_pretrained(copy)
processor.save_pretrained(copy)
piped = pipeline("fmri-to-text", model=copy, trust_remote_code=True)(path, subject="sim02")
print(json.dumps([processor.batch_decode(ids, skip_special_tokens=True), piped]))
"""


def get_trainable_names(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def test_remote_code_works_offline_and_after_saving_again(run, scenes, tmp_path):
    np.save(betas := tmp_path / "betas.npy", np.load(scenes / "subjects/sim02/betas.npy")[:30])
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(tmp_path / "modules")}
    command = [sys.executable, "-c", REMOTE_CODE_SCRIPT, run, betas, tmp_path / "copy"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, input="")
    assert result.returncode == 0, result.stderr
    texts, pipeline_results = json.loads(result.stdout)
    expected = yomind.caption(run, betas, "sim02")
    assert texts == [row["caption"] for row in pipeline_results] == [caption.text for caption in expected]
    assert [row["confidence"] for row in pipeline_results] == pytest.approx(
        [caption.confidence for caption in expected], abs=1e-5
    )


@pytest.mark.parametrize("consensus", [False, True])
def test_save_and_load_round_trip(consensus, tmp_path):
    model = build_tiny_model(consensus)
    model.save_pretrained(tmp_path)
    loaded = YoMindModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded.generate(draw_trials("ann"), "ann"), model.generate(draw_trials("ann"), "ann"))
    assert get_trainable_names(loaded) == get_trainable_names(model)


def test_bfloat16_does_not_round_the_voxel_scaling(tmp_path):
    model = build_tiny_model(True)
    model.get_subject_input("ann").mean.fill_(2001.5)
    model.save_pretrained(tmp_path)
    for rounded in (YoMindModel.from_pretrained(tmp_path, dtype=torch.bfloat16), model.bfloat16()):
        assert (rounded.get_subject_input("ann").mean == 2001.5).all()
        assert len(rounded.generate(draw_trials("ann") + 2001.5, "ann")) == 6


def test_unit_length_scaling_is_per_region():
    entry = build_subject_record("ann", [2, 2, 3]) | {"patch_names": ["early", "early", "ventral"]}
    layer = LearnedInput(YoMindConfig(), entry)
    expected = torch.tensor([[0.5, 0.5, 0.5, 0.5, 0.6, 0.8, 0]])
    torch.testing.assert_close(layer.scale_voxels(torch.tensor([[7.0, 7, 7, 7, 3, 4, 0]])), expected)


def test_missing_weight_raises(tmp_path):
    build_tiny_model().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["bridge.key_value.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="1 missing weights, such as bridge.key_value.weight"):
        YoMindModel.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epsilom": 2}, "Unknown config key 'epsilom'. Did you mean 'epsilon'"),
        ({"alignment": "ot"}, "choose one of transport"),
        ({"input_layer": "lasso"}, "choose one of learned, ridge"),
        ({"format_version": 99}, "Upgrade"),
    ],
)
def test_invalid_config_raises(change, message, tmp_path):
    build_tiny_model().save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        YoMindModel.from_pretrained(tmp_path)


def test_only_the_encoder_cross_attention_and_dustbin_train():
    model = build_tiny_model()
    model(draw_trials("ann", 2), "ann", torch.tensor([[3, 0], [4, 0]]), torch.randn(2, 6, 8)).loss.backward()
    names_with_gradient = {name for name, parameter in model.named_parameters() if parameter.grad is not None}
    assert names_with_gradient == {name for name in get_trainable_names(model) if not name.startswith("inputs.1.")}
    assert "alignment.dustbin" in names_with_gradient
    assert {name.split(".")[3] for name in names_with_gradient if name.startswith("decoder.")} == {"cross_attention"}


def test_paper_preset_has_published_sizes_and_loss_decreases():
    sizes = [2959, 2958, 986, 7604, 834, 7799, 950, 3548]
    model = YoMindModel(YoMindConfig(**load_preset("paper")["model"], subjects=[build_subject_record("subj01", sizes)]))
    counts = {name: parameter.numel() for name, parameter in model.named_parameters()}
    # The figure leaves out the layer norms, and gives each of the 12 layers its own keys and values.
    cross = [count for name, count in counts.items() if name.startswith("bridge.") or ".cross_attention." in name]
    assert sum(cross) - 12 * 2 * 768 == 1_780_416
    assert sum(counts[name] for name in counts.keys() - get_trainable_names(model)) == 124_439_808  # GPT-2
    assert (len(model.encoder.blocks), model.encoder.blocks[0].heads, counts["encoder.blocks.0.mlp_in.bias"]) == (
        16,
        16,
        3072,
    )

    batch = {
        "fmri": torch.randn(2, 27_638),
        "labels": torch.tensor([[5, 50256]] * 2),
        "elements": torch.randn(2, 89, 512),
    }
    before = model(**batch)
    before.loss.backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    assert before.plan.shape == (2, 9, 89)
    assert model(**batch).loss < before.loss


@pytest.mark.parametrize("name", list_preset_names())
def test_every_preset_is_a_valid_config(name):
    values = load_preset(name)["model"]
    assert YoMindConfig(**values).to_diff_dict().items() >= values.items()


def test_new_model_has_format_2_and_released_model_keeps_format_1():
    assert build_tiny_model().config.to_diff_dict()["format_version"] == 2
    assert YoMindConfig.from_pretrained(FIXTURES / "ridge").to_diff_dict()["format_version"] == 1


def test_exactly_the_settable_fields_are_documented():
    types = YoMindConfig.get_settable_types()
    assert re.findall(r"^ {4}(\w+): ", inspect.getdoc(YoMindConfig), re.MULTILINE) == list(types)
    assert types["epsilon"] is float and not types.keys() & {"subjects", "vocab_size", "bank_tokens"}


def test_subject_is_selected_by_name_default_or_index():
    model = build_tiny_model(True)
    assert model.config.get_subject("bob")["voxels"] == 26
    assert build_tiny_model(subjects=[build_subject_record("eve", [3, 4])]).config.get_subject()["name"] == "eve"
    for name in (None, "eve"):
        with pytest.raises(ValueError, match="ann, bob"):
            model.config.get_subject(name)
    inputs = {"features": torch.randn(2, 2, 16), "bank_index": torch.tensor([0, 1])}
    loss = model(subject_indices=torch.tensor([1, 0]), **inputs).loss
    assert model(subject=["bob", "ann"], **inputs).loss == loss != model(subject=["ann", "bob"], **inputs).loss


def test_peft_lora_wraps_model():
    model, fmri = build_tiny_model(), draw_trials("ann")
    expected = model.generate(fmri, "ann")
    wrapped = get_peft_model(model, LoraConfig(r=2, target_modules=["query_key_value"]))
    assert torch.equal(wrapped.generate(fmri=fmri, subject="ann"), expected)
    wrapped(fmri=fmri, subject="ann", labels=torch.tensor([[3, 0]] * 6)).loss.backward()
    assert all(("lora_" in name) == (parameter.grad is not None) for name, parameter in wrapped.named_parameters())


def test_offloading_is_refused_and_one_device_works(tmp_path):
    model, fmri = build_tiny_model(True), draw_trials("ann")
    model.save_pretrained(tmp_path)
    loaded = YoMindModel.from_pretrained(tmp_path, device_map="cpu")
    assert torch.equal(loaded.generate(fmri, "ann"), model.generate(fmri, "ann"))
    device_map = dict.fromkeys(("seen", *dict(model.named_children())), "cpu") | {"decoder": "disk"}
    for options in ({"device_map": device_map}, {"device_map": "auto", "max_memory": {"cpu": 20_000}}):
        with pytest.raises(ValueError, match="without device_map"):
            YoMindModel.from_pretrained(tmp_path, offload_folder=tmp_path / "offload", **options)
    cpu_offload(model, torch.device("cpu"))
    for method in (model, model.generate, model.semantic_embedding):
        with pytest.raises(ValueError, match="offloaded"):
            method(fmri, "ann")
