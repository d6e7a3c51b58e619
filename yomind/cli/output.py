"""What the commands print. Each function imports what it needs, so that `--help` stays fast."""

from collections.abc import Iterable, Mapping
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from yomind.ablation.results import AblationResult
    from yomind.evaluation.metrics_file import MetricsFile

type Result = Mapping[str, Any]  # the content of a JSON file


def print_path(path: Path) -> None:
    print(f"Wrote {path}.")


def print_evaluation(metrics: "MetricsFile", out: str) -> None:
    from yomind.evaluation.summary import format_summary

    print(format_summary(metrics))
    print(f"\nWrote the predictions, metrics.json and report.html to {out}.")


def print_cross_validation(metrics: "MetricsFile", output_directory: str) -> None:
    print_evaluation(metrics, output_directory)
    if "confusion_matrix" in metrics["cross_validation"]:
        print("The confusion matrix is there too, as CSV, SVG and PNG.")


def print_ablation(table: "AblationResult") -> None:
    from yomind.ablation.tables import format_markdown

    print(format_markdown(table), end="")


def print_captions(captions: Iterable[tuple[str, float]], confidence: bool = True) -> None:
    """Print one line per trial.

    Args:
        confidence: Follow each caption with a tab and its confidence.
    """
    for text, score in captions:
        line = " ".join(text.split())
        print(f"{line}\t{score:.3f}" if confidence else line)


def print_scores(result: Result, json: bool = False) -> None:
    """Print a table per subject, and one of their mean.

    Args:
        json: Print one JSON object instead of a table.
    """
    if json:
        print(dumps(result, indent=2))
        return
    subjects = result.get("subjects", {})
    title = f"{result['stimuli']} stimuli"
    if result["stimuli"] < result["reference_stimuli"]:
        title += f" of the references' {result['reference_stimuli']}"
    if len(subjects) > 1:
        for subject, scores in subjects.items():
            print(_format_score_table(subject, scores), end="\n\n")
        title = f"mean of {len(subjects)} subjects, {title}"
    print(_format_score_table(title, result))


def _format_score_table(title: str, scores: Result) -> str:
    from yomind.core.reporting import format_interval

    is_paired = "p_value" in scores
    lines = [title, f"{'metric':12}{'score':>8}{'95% interval':>20}" + is_paired * f"{'against':>10}{'p':>9}"]
    for metric, (low, high) in scores["interval"].items():
        interval = format_interval({"low": low, "high": high}, 2)
        lines.append(f"{metric:12}{scores[metric]:8.2f}{interval:>20}")
        if is_paired:
            lines[-1] += f"{scores['against'][metric]:10.2f}{scores['p_value'][metric]:9.4f}"
    return "\n".join(lines)


def print_reconstruction(results: Result) -> None:
    from yomind.core.reporting import format_interval

    if results["not_evidence"]:
        print(f"This result is not evidence. {results['not_evidence']}")
    for stage, summary in results["stages"].items():
        print(f"{stage:18}{'score':>8}{'95% interval':>18}{'shuffled':>10}{'p':>9}")
        for metric, estimate in summary["mean"].items():
            line = f"  {metric:16}{estimate['value']:8.2f}"
            if "shuffled" in estimate:
                line += f"{format_interval(estimate, 2):>18}{estimate['shuffled']['value']:10.2f}"
                line += f"{estimate['p_value']:9.4f}"
            print(line)
