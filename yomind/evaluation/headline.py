"""The sentences that lead the terminal summary and the report."""

from collections.abc import Mapping

from yomind.core.statistics import Estimate
from yomind.evaluation.metrics_file import MetricsFile

# In order of preference. Word overlap cannot detect a weak signal, so CIDEr is last.
HEADLINE_METRICS = {
    "accuracy": "category accuracy in percent",
    "caption_two_way": "two-way identification in percent, where chance is 50",
    "cider": "CIDEr",
}
SIGNIFICANCE_LEVEL = 0.05


def format_headline(metrics: MetricsFile, labels: Mapping[str, str]) -> str:
    """Compare the model with its shuffled control, and then with the strongest other control. `labels` is by system."""
    if metrics.get("not_evidence"):
        return f"This result is not evidence. {metrics['not_evidence']}"
    conditions = list(metrics.get("conditions", {}).values())
    systems = conditions[0].get("systems", {}) if conditions else {}
    controls = {system: scores["mean"] for system, scores in systems.items()}
    model, shuffled = controls.pop("model", {}), controls.pop("shuffled", None)
    if not (metric := next((name for name in HEADLINE_METRICS if name in model), None)):
        return ""
    sentences = ["The model has no shuffled control here, so these scores do not show that it decodes anything."]
    if shuffled is not None and metric in shuffled:
        sentences = [_format_comparison(metric, model[metric], shuffled[metric], "its own shuffled control")]
    for name in dict.fromkeys([metric, "cider"]):
        if values := {system: scores[name]["value"] for system, scores in controls.items() if name in scores}:
            strongest = max(values, key=values.__getitem__)
            if name == metric or values[strongest] > model[name]["value"]:  # a loss in CIDEr is always stated
                description = f"the strongest other control, “{labels.get(strongest, strongest)}”"
                sentences.append(_format_comparison(name, model[name], controls[strongest][name], description))
    return " ".join(sentences)


def _format_comparison(metric: str, model: Estimate, control: Estimate, description: str) -> str:
    p_value = control["p_value"]
    is_significant = p_value < SIGNIFICANCE_LEVEL
    if model["value"] > control["value"]:
        outcome = "scored higher than" if is_significant else "did not score reliably higher than"
    elif model["value"] < control["value"]:
        outcome = "scored lower than" if is_significant else "scored lower, though not reliably, than"
    else:
        outcome = "scored no higher than"
    return (
        f"The model {outcome} {description}: {model['value']:.1f} against {control['value']:.1f} "
        f"({HEADLINE_METRICS[metric]}; {format_p_value(p_value)})."
    )


def format_p_value(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
