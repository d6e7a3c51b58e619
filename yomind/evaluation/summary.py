"""`metrics.json` as a compact table for the terminal."""

from yomind.core.reporting import ORIGIN_LABELS, format_interval
from yomind.evaluation.headline import format_headline
from yomind.evaluation.metrics import METRICS
from yomind.evaluation.metrics_file import MetricsFile
from yomind.evaluation.report import (
    LABELS,
    describe_cross_validation,
    describe_provenance,
    describe_seen_stimuli,
    describe_task,
    describe_units,
)

# CIDEr is last, beside its interval and p-value.
COLUMNS = ["accuracy"] + sorted(
    (name for name, metric in METRICS.items() if metric.is_in_summary), key=lambda name: name == "cider"
)


def format_summary(metrics: MetricsFile) -> str:
    """Format the means over subjects, with CIDEr's interval and each control's paired p-value for it."""
    origin = ORIGIN_LABELS[metrics["origin"]]
    introduction = describe_task(metrics), format_headline(metrics, LABELS), describe_cross_validation(metrics)
    lines = list(filter(None, [*introduction, describe_seen_stimuli(metrics)]))
    lines += [""] if lines else []
    lines += [f"{metrics['model']} on {metrics['dataset']} ({origin}). {describe_provenance(metrics)}"]
    for name, condition in metrics["conditions"].items():
        model = condition["systems"]["model"]
        columns = [metric for metric in COLUMNS if metric in model["mean"]]
        rows = [["", *(LABELS[metric] for metric in columns), "95% interval", "p", "copied"]]
        for system, scores in condition["systems"].items():
            cider = scores["mean"]["cider"]
            rows.append(
                [
                    LABELS[system],
                    *(f"{scores['mean'][metric]['value']:.1f}" for metric in columns),
                    format_interval(cider),
                    f"{cider['p_value']:.4f}" if "p_value" in cider else "",
                    f"{scores['copied']:.0f}%" if "copied" in scores else "",
                ]
            )
        label_width, *widths = (max(map(len, column)) for column in zip(*rows))
        sizes = f"{condition['captions']:,} captions of {condition['stimuli']:,} stimuli"
        lines += ["", f"{LABELS[name]}: {sizes}, {len(model['subjects'])} subject(s)"]
        lines += [
            "  ".join([label.ljust(label_width), *map(str.rjust, cells, widths)]).rstrip() for label, *cells in rows
        ]
        if two_way := model["mean"].get("caption_two_way"):
            label = LABELS["caption_two_way"]
            lines.append(f"{label}: {two_way['value']:.1f}% ({format_interval(two_way)}; chance 50%)")
        if note := describe_units(condition):
            lines.append(note)
        for task, result in condition.get("identification", {}).items():
            baseline = f"pool {result['pool']:,}, chance {result['chance']:.3g}%"
            lines.append(f"{LABELS[task]}: {result['mean']['value']:.1f}% ({baseline})")
    if skipped := {part: None for condition in metrics["conditions"].values() for part in condition["skipped"]}:
        lines += ["", f"Not computed: {', '.join(skipped)}. The report says why."]
    return "\n\n".join(["\n".join(lines), *map(format_summary, metrics.get("other_tasks", {}).values())])
