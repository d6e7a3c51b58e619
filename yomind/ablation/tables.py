"""An ablation's result as Markdown, CSV and JSON. Row names come from users' files, so they are escaped."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path

from dataset_scripts.outputs import Output, OutputKind, has_signature
from yomind.ablation import trainings
from yomind.ablation.results import AblationResult
from yomind.core.reporting import ORIGIN_LABELS, format_interval
from yomind.core.reporting.csv_text import escape_csv_text
from yomind.evaluation.metrics import METRICS

TABLE_FILES = JSON_FILE, MARKDOWN_FILE, CSV_FILE = "table.json", "table.md", "table.csv"
METHODS_ONLY_METRICS = ("bleu1", "bleu2", "bleu3")


class AblationOutputKind(OutputKind):
    def find_unrecorded_files(self, directory: Path) -> set[Path]:
        """Recognize the tables and each training separately, as an unfinished ablation has no tables."""
        return {path for path in super().find_unrecorded_files(directory) if path.parent == directory} | {
            path
            for training_directory in directory.glob(trainings.TRAININGS_GLOB)
            if has_signature(training_directory / trainings.SETTINGS_FILE, '(?s)"row".*"shared".*"identity"')
            for pattern in (*trainings.TRAINING_PATTERNS, ".lock")
            for path in training_directory.glob(pattern)
        }


ABLATION_OUTPUT = AblationOutputKind(
    "ablation",
    (*TABLE_FILES, *(f"{trainings.TRAININGS_GLOB}/{pattern}" for pattern in trainings.TRAINING_PATTERNS)),
    '"cider_by_seed"',
)


def write_tables(output: Output, result: AblationResult) -> None:
    with output.publish() as directory, (directory / CSV_FILE).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(_iterate_csv_rows(result))
        (directory / JSON_FILE).write_text(json.dumps(result, indent=2), "utf-8")
        (directory / MARKDOWN_FILE).write_text(format_markdown(result), "utf-8")


def format_markdown(result: AblationResult) -> str:
    baseline, first_row = next(iter(result["rows"].items()))
    metrics = [name for name in first_row["scores"] if result["table"] == "methods" or name not in METHODS_ONLY_METRICS]
    header = [
        "Row",
        "Alignment",
        "Voxels",
        *(METRICS[name].label for name in metrics),
        "p",
        "CIDEr by seed",
        "Schedule run",
    ]
    body = [
        [
            _escape_markdown(name) + ("" if row["converged"] else " (not converged)"),
            row["alignment"],
            f"{row['voxels']:,}",
            *(f"{row['scores'][key]['value']:.1f} ({format_interval(row['scores'][key])})" for key in metrics),
            "" if name == baseline else f"{row['scores']['cider']['p_value']:.4f}",
            ", ".join(f"{value:.1f}" for value in row["cider_by_seed"]),
            f"{row['schedule']:.3g}%" if row["schedule"] < 100 else f"{row['schedule']:.0f}%",
        ]
        for name, row in result["rows"].items()
    ]
    overrides = "".join(
        f", {key} {' '.join(map(str, value)) if isinstance(value, list) else value}"
        for key, value in sorted(result["overrides"].items())
    )
    introduction = (
        f"Dataset {result['dataset']} ({ORIGIN_LABELS[result['origin']]}): "
        f"{len(result['subjects'])} subject(s), {result['stimuli']:,} test stimuli, repeats averaged. "
        f"References: {result['references']}. Preset {result['preset']}{overrides}."
    )
    if result["not_evidence"]:
        introduction = f"This result is not evidence. {result['not_evidence']} {introduction}"
    notes = [
        f"Scores ×100 are means over subjects and {len(result['seeds'])} seed(s), with 95% intervals over "
        f"{result['units']:,} independent stimuli or blocks. "
        f"p is the paired test of CIDEr against {baseline}. Both hold the seeds fixed, so compare a difference with "
        f"the spread between seeds. A row is not converged if a training had under "
        f"{trainings.MIN_SCHEDULE_FRACTION:.0%} of its preset's examples, or if its last validation loss was over "
        f"{trainings.MAX_FINAL_IMPROVEMENT:.0%} below all earlier ones.",
        *(f"{METRICS[metric].label} was not computed: {reason}." for metric, reason in result["skipped"].items()),
    ]
    separator = ["---", "---", *["---:"] * (len(header) - 2)]
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in [header, separator, *body])
    return (
        "\n\n".join([f"# {result['title']}", _escape_markdown(introduction), table, *map(_escape_markdown, notes)])
        + "\n"
    )


def _escape_markdown(text: str) -> str:
    # An underscore inside a word needs no escape.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _iterate_csv_rows(result: AblationResult) -> Iterator[list[object]]:
    metrics = list(next(iter(result["rows"].values()))["scores"])
    suffixes = {"value": "", "low": "_low", "high": "_high", "p_value": "_p"}
    score_headers = [metric + suffix for metric in metrics for suffix in suffixes.values()]
    seed_headers = [f"cider_seed{seed}" for seed in result["seeds"]]
    yield [
        "row",
        "voxels",
        *score_headers,
        *seed_headers,
        "schedule_percent",
        "converged",
        "simulated",
        "origin",
        "alignment",
    ]
    for name, row in result["rows"].items():
        label = escape_csv_text(name)
        scores = [row["scores"][metric].get(key, "") for metric in metrics for key in suffixes]
        details = row["schedule"], row["converged"], result["simulated"], result["origin"], row["alignment"]
        yield [label, row["voxels"], *scores, *row["cider_by_seed"], *details]
