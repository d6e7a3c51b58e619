"""`train`: from a prepared dataset to a model directory."""

from pathlib import Path

from dataset_scripts.caption_reader import CaptionSource
from yomind.trained_models.recipe import SettingValue


def train(
    data: str | Path,
    output_dir: str | Path,
    preset: str = "default",
    *,
    overwrite: bool = False,
    **overrides: SettingValue | CaptionSource,
) -> Path:
    """Train a model and return its directory. Repeating an interrupted call resumes it.

    Args:
        data: A prepared dataset's directory or Hub id.
        output_dir: The model directory to write.
        preset: The settings to start from: default, paper, mindgpt, mindsa, dir or tiny.
        overwrite: Replace the model in the output directory.
        overrides: Any field of `Recipe`, `YoMindConfig` or transformers' `TrainingArguments`. `push_to_hub` also takes
            a repository id, and uploads the finished model, privately unless `hub_private_repo` is false.
            `targets` and `descriptions` also take a dict or DataFrame.
    """
    from dataset_scripts.store import PreparedDataset
    from modeling_yomind import YoMindConfig
    from yomind.training.corpus import Corpus
    from yomind.training.new_model import NewModelJob
    from yomind.training.recipe import resolve_settings

    settings, dataset = resolve_settings(preset, overrides), PreparedDataset(data)
    recipe = settings.recipe
    corpus = Corpus(dataset, recipe.subjects or dataset.subjects, recipe, YoMindConfig(**settings.model))
    return NewModelJob(settings, corpus, Path(output_dir), overwrite).run()
