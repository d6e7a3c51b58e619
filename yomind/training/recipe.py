"""A preset with the user's overrides, checked and sorted into model config, recipe and training arguments."""

import dataclasses
import difflib
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from hub_configs import load_preset
from modeling_yomind import YoMindConfig
from yomind.semantics.texts import resolve_text_file
from yomind.trained_models.recipe import TEXT_KEYS, Recipe

type SettingValues = dict[str, Any]  # by key; `YoMindConfig`, `Recipe` and `TrainingArguments` define their types


@dataclasses.dataclass
class Settings:
    preset: str
    model: SettingValues
    recipe: Recipe
    training: SettingValues


def resolve_settings(preset: str, overrides: SettingValues, base: dict[str, SettingValues] | None = None) -> Settings:
    """Apply `overrides` to `preset`, or to the sections `base`. Unknown keys and invalid values raise `ValueError`."""
    sections = base or load_preset(preset)
    sections_by_key = (
        {field.name: "training" for field in dataclasses.fields(TrainingArguments) if field.init}
        | dict.fromkeys(YoMindConfig.get_settable_types(), "model")
        | {field.name: "recipe" for field in dataclasses.fields(Recipe)}
    )
    for key, value in overrides.items():
        if key not in sections_by_key:
            matches = difflib.get_close_matches(key, sections_by_key, n=1)
            advice = f"Did you mean {matches[0]!r}?" if matches else "docs/training.md lists the settings."
            raise ValueError(f"Unknown setting {key!r}. {advice}")
        if value is not None and key in TEXT_KEYS:
            path = resolve_text_file(value)
            sections["recipe"][key] = str(Path(path).resolve()) if path else None  # "" selects the dataset's captions
        elif value is not None:
            sections[sections_by_key[key]][key] = value
    YoMindConfig(**sections["model"])  # validates the values
    if "num_train_epochs" in overrides and "min_steps" not in overrides:
        sections["recipe"]["min_steps"] = 1
    return Settings(preset, sections["model"], Recipe(**sections["recipe"]), sections["training"])
