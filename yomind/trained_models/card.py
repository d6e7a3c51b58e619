"""The model card: a model's data, recipe and scores, as text and as Hub metadata."""

from pathlib import Path

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from dataset_scripts.atomic import write_atomically
from dataset_scripts.card import escape_markdown
from yomind.core.pretrained_names import RANDOM
from yomind.core.reporting.page import ORIGIN_LABELS
from yomind.trained_models.record import ScoreTable, TrainingRecord, read_training_record, write_training_record

METRIC_LABELS = {"cider": "CIDEr", "bleu4": "BLEU-4", "rouge_l": "ROUGE-L"}


def save_test_scores(model_directory: Path, table: ScoreTable) -> None:
    """Store `table` as the test scores in the model's recipe.json and card."""
    record = read_training_record(model_directory)
    record.test = table
    write_training_record(model_directory, record)
    write_card(model_directory, record)


def write_card(model_directory: Path, record: TrainingRecord) -> None:
    """Write README.md in `model_directory`."""
    datasets = [training.data for training in record.history]
    origins = {dataset.name: dataset.origin for dataset in datasets}
    tables = {}
    for split, table in {"test": record.test, "validation": record.validation}.items():
        if table is not None:
            name = table.dataset or record.data.name
            origin = table.origin or origins.get(name, "unstated")
            tables[split] = (name, ORIGIN_LABELS[origin], table)
    results = [
        EvalResult(
            task_type="fmri-to-text",
            dataset_type=name,
            dataset_name=f"{name} ({origin_label})",
            dataset_split=split,
            metric_type=metric if system == "model" else f"{metric}_{system}",
            metric_name=label if system == "model" else f"{label} of the {system} control",
            metric_value=round(scores[metric], 2),
        )
        for split, (name, origin_label, table) in tables.items()
        for system, scores in table.scores.items()
        for metric, label in METRIC_LABELS.items()
        if metric in scores
    ]
    language_model = record.recipe.language_model
    is_simulated = any(dataset.origin == "simulated" for dataset in datasets)
    metadata = ModelCardData(
        model_name=f"Yo'Mind ({record.preset})",
        language="en",
        license="other",
        library_name="transformers",
        tags=["fmri-to-text", "fmri", "neuroscience", "custom_code", *(["simulated"] if is_simulated else [])],
        datasets=list(origins),
        base_model=None if language_model == RANDOM or Path(language_model).exists() else language_model,
        eval_results=results,
        yomind={key: getattr(record, key) for key in ("preset", "seed", "steps", "batch")},
    )
    card = ModelCard.from_template(
        metadata,
        str(Path(__file__).with_name("card.md.jinja")),
        record=record,
        datasets=datasets,
        tables=tables,
        metric_labels=METRIC_LABELS,
        origin_labels=ORIGIN_LABELS,
        escape=escape_markdown,
    )
    with write_atomically(model_directory / "README.md") as temporary_path:
        card.save(temporary_path)
