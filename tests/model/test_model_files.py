"""Damaged, incomplete and subclassed model directories are refused by name."""

import json
import re
import shutil

import pytest

from modeling_yomind import YoMindModel, YoMindProcessor
from tests.test_released_formats import FIXTURES
from yomind.trained_models.loading import load_trained_model
from yomind.trained_models.model_files import REQUIRED_FILES

DAMAGES = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed_tail": lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
    "zeroed_head": lambda content: content[len(content) // 2 :].rjust(len(content), b"\0"),
    "other_json": lambda content: b"{}",
}


class CustomModel(YoMindModel):
    pass


class CustomProcessor(YoMindProcessor):
    pass


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FIXTURES / "ridge", tmp_path / "model")


@pytest.mark.parametrize("name", [*REQUIRED_FILES, "model.safetensors", "recipe.json"])
def test_damaged_file_is_named(name, directory):
    content = (directory / name).read_bytes()
    for damage in DAMAGES.values():
        (directory / name).write_bytes(damage(content))
        with pytest.raises(ValueError, match=rf"{re.escape(name)} is truncated|damaged.*{re.escape(name)}"):
            load_trained_model(directory)


@pytest.mark.parametrize("name", [*REQUIRED_FILES, "model.safetensors"])
def test_missing_file_is_named(name, directory):
    (directory / name).unlink()
    with pytest.raises(FileNotFoundError, match=re.escape(name)):
        load_trained_model(directory)


def test_sharded_model_loads_and_missing_shard_is_named(directory):
    YoMindModel.from_pretrained(FIXTURES / "ridge").save_pretrained(directory, max_shard_size="50KB")
    (directory / "model.safetensors").unlink(missing_ok=True)
    assert load_trained_model(directory).model.config.subject_names == ["sim01"]
    shard = max(directory.glob("model-*.safetensors"))
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        load_trained_model(directory)


def test_mistyped_path_is_named_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    for name in ("runs/typo", "typo"):
        with pytest.raises(FileNotFoundError, match=f"The model {name} does not exist"):
            load_trained_model(name)


@pytest.mark.parametrize("subclass", [CustomModel, CustomProcessor])
def test_saved_subclass_is_refused(subclass, directory):
    subclass.from_pretrained(FIXTURES / "ridge").save_pretrained(directory)
    with pytest.raises(ValueError, match=f"custom class .*{subclass.__name__}"):
        load_trained_model(directory)


def test_class_of_the_same_name_in_another_module_is_refused(directory):
    config = json.loads((directory / "config.json").read_bytes())
    config["auto_map"]["AutoModel"] = "custom.YoMindModel"
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="custom class custom.YoMindModel"):
        load_trained_model(directory)


def test_code_in_the_directory_is_not_run(directory, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    for name in ("modeling_yomind", "configuration_yomind", "processing_yomind", "custom"):
        (directory / f"{name}.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w').close()")
    config = json.loads((directory / "tokenizer_config.json").read_bytes())
    config |= {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="tokenizer_config.json"):
        load_trained_model(directory)
    assert not (tmp_path / "executed").exists()
