"""`adapt`: add subjects to a trained model."""

from pathlib import Path

from dataset_scripts.caption_reader import CaptionSource
from yomind.trained_models.recipe import SettingValue

MAX_RANK = 1024  # above every preset's encoder_width, beyond which a higher rank adds nothing


def adapt(
    model: str | Path,
    data: str | Path,
    output_dir: str | Path,
    *,
    rank: int = 8,
    overwrite: bool = False,
    **overrides: SettingValue | CaptionSource,
) -> Path:
    """Add a dataset's new subjects to a model, and return its directory. Existing subjects' captions do not change.

    Each new subject gets an input layer, and a LoRA on the cross-attention's keys and values that only it uses. They
    are trained with the `regions`, `descriptions` and `targets` of the model's first subjects, unless these are
    overridden. A text file that has none of the dataset's stimuli is not used, and "" selects the dataset's captions.

    Args:
        model: The trained model's directory or Hub id.
        data: The directory or Hub id of a prepared dataset with new subjects.
        output_dir: The model directory to write. Repeating an interrupted call resumes it.
        rank: The rank of each new subject's LoRA, from 1 to 1,024.
        overwrite: Replace the model in the output directory.
        overrides: Fields of `Recipe`, such as `subjects`, `regions` and `max_trials`, and any field of transformers'
            `TrainingArguments`.
    """
    if rank not in range(1, MAX_RANK + 1):
        raise ValueError(f"rank is {rank!r}; it must be an integer from 1 to {MAX_RANK:,}.")
    from dataset_scripts.outputs import check_output
    from dataset_scripts.store import PreparedDataset
    from yomind.trained_models.loading import load_trained_model
    from yomind.training.corpus import Corpus
    from yomind.training.inheritance import inherit_settings, select_new_subjects
    from yomind.training.model_output import MODEL_OUTPUT
    from yomind.training.new_subjects import AdaptationJob

    check_output(output_dir, MODEL_OUTPUT, overwrite=True)  # completes an interrupted publication into `model`
    base, dataset = load_trained_model(model), PreparedDataset(data)
    settings = inherit_settings(base, dataset, overrides)
    subjects = select_new_subjects(base, dataset, settings.recipe.subjects or dataset.subjects)
    corpus = Corpus(dataset, subjects, settings.recipe, base.model.config)
    return AdaptationJob(settings, corpus, Path(output_dir), overwrite, base, rank).run()
