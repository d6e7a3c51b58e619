"""The files of a model directory, and checks that name a damaged one before any is loaded."""

import json
import zipfile
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from dataset_scripts.hub import is_hub_id
from dataset_scripts.messages import require_files, wrap_read_errors
from yomind.trained_models.record import RECIPE_FILE

REQUIRED_FILES = [
    "config.json",
    "processor_config.json",
    "session_means.npz",
    "tokenizer.json",
    "tokenizer_config.json",
]
# With the model's code, only these are uploaded.
MODEL_FILES = [
    *REQUIRED_FILES,
    "generation_config.json",
    "model*.safetensors*",
    RECIPE_FILE,
    "training_log.jsonl",
    "README.md",
]
# Keys that these files have had since format 1.
REQUIRED_KEYS = {
    "config.json": ("model_type", "format_version", "subjects"),
    "processor_config.json": ("sessions", "remove_drift"),
    "tokenizer.json": ("model",),
    "tokenizer_config.json": ("eos_token",),
    "model.safetensors.index.json": ("weight_map",),
}
INSTALLED_CLASSES = {
    "AutoConfig": "configuration_yomind.YoMindConfig",
    "AutoModel": "modeling_yomind.YoMindModel",
    "AutoProcessor": "processing_yomind.YoMindProcessor",
}


def find_model_directory(name: str | Path) -> Path:
    """Return the local directory `name`, or the snapshot of that Hub id, with its files checked."""
    directory = Path(name)
    if not directory.exists() and is_hub_id(str(name)):
        try:
            directory = Path(snapshot_download(str(name), allow_patterns=MODEL_FILES))
        except Exception as error:  # the client's network errors share no base class with its own
            raise FileNotFoundError(
                f"The model {name} does not exist as a local directory, and could not be downloaded from the Hub "
                f"({type(error).__name__}). Check the path, or the network and `hf auth login`."
            ) from error
    if not (directory / "config.json").is_file():
        problem = "has no config.json" if directory.exists() else "does not exist"
        raise FileNotFoundError(f"The model {name} {problem}. Pass the output_dir of a finished `train`, or a Hub id.")
    _require_installed_classes(directory / "config.json")
    _require_readable_files(directory)
    _require_installed_classes(directory / "processor_config.json")
    return directory


def read_model_json(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError(f"expected a JSON object, found {type(content).__name__}")
        if missing_keys := [key for key in REQUIRED_KEYS.get(path.name, ()) if key not in content]:
            raise ValueError(f"it lacks the keys {', '.join(missing_keys)}")
    return content


def _require_readable_files(directory: Path) -> None:
    index_path = directory / "model.safetensors.index.json"
    is_sharded = index_path.is_file() and not (directory / "model.safetensors").is_file()
    weight_files = set(read_model_json(index_path)["weight_map"].values()) if is_sharded else {"model.safetensors"}
    require_files(
        [directory / name for name in (*REQUIRED_FILES, *sorted(weight_files))],
        "Copy or download the whole model again. To save one, call save_pretrained on the model and on its processor.",
    )
    for path in sorted(path for pattern in MODEL_FILES for path in directory.glob(pattern)):
        if path.suffix == ".json":
            read_model_json(path)
        elif path.suffix == ".npz":
            with wrap_read_errors(path, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
                if member := archive.testzip():
                    raise ValueError(f"{member} fails its checksum")
        elif path.name in weight_files:
            with wrap_read_errors(path, SafetensorError), safe_open(path, "pt"):
                pass


def _require_installed_classes(path: Path) -> None:
    """Raise `ValueError` for a saved subclass, since the installed base class would compute other results."""
    content = read_model_json(path)
    class_names = [*(content.get("architectures") or ()), content.get("processor_class")]
    # A reference may start with the id of the repository that holds the code, as in "owner/name--module.Class".
    class_names += [str(content.get("auto_map", {}).get(key, "")).rpartition("--")[2] for key in INSTALLED_CLASSES]
    installed = {name for reference in INSTALLED_CLASSES.values() for name in (reference, reference.split(".")[1])}
    if custom_classes := [name for name in class_names if name and name not in installed]:
        raise ValueError(
            f"{path} names the custom class {custom_classes[0]}. Yo'Mind's commands never run a model directory's "
            "code, and the base class would give other results. Load it in Python with trust_remote_code=True, write "
            "its captions to a file, and pass that to `score`."
        )
