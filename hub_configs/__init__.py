"""Presets: a model config, a recipe and training arguments each, as YAML."""

from importlib.resources import files
from typing import Any

import yaml

SECTIONS = ("model", "recipe", "training")


def list_preset_names() -> list[str]:
    return sorted(
        entry.name.removesuffix(".yaml") for entry in files(__name__).iterdir() if entry.name.endswith(".yaml")
    )


def load_preset(name: str) -> dict[str, dict[str, Any]]:
    """Return a preset's three sections, merged over those of the preset that it `extends`."""
    if name not in list_preset_names():
        raise ValueError(f"There is no preset {name!r}; choose one of {', '.join(list_preset_names())}.")
    preset = yaml.safe_load((files(__name__) / f"{name}.yaml").read_text("utf-8"))
    base = load_preset(preset["extends"]) if "extends" in preset else {}
    return {section: base.get(section, {}) | preset.get(section, {}) for section in SECTIONS}
