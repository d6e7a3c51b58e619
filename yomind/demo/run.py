"""`run_demo`: synthetic scenes, simulated subjects, a trained model and a report, from no input."""

import json
import tempfile
from pathlib import Path

from dataset_scripts.outputs import OutputKind, open_output
from dataset_scripts.prepare import prepare
from dataset_scripts.store import PreparedDataset
from yomind.demo.simulation import write_simulation
from yomind.evaluation.metrics_file import MetricsFile, SystemScores
from yomind.evaluation.report import LABELS
from yomind.evaluation.run import evaluate
from yomind.training.run import train

PRINTED_CAPTION_COUNT, MARKER_FILE = 12, "SIMULATED.txt"
NOTICE = "The subjects are SIMULATED and the scenes are drawn. These scores say nothing about real brains."
ATTRIBUTION = (
    "In `default`, the fMRI transformer, the transport with a dustbin and the frozen GPT-2 are the paper's.\n"
    "The ridge input layer and the caption bank, which give most of the score, are ours (docs/choices.md)."
)
DEMO_OUTPUT = OutputKind("demo", (MARKER_FILE,), "The subjects are SIMULATED")


def run_demo(out: str | Path = "demo", preset: str = "default", seed: int = 0, overwrite: bool = False) -> MetricsFile:
    """Train on simulated subjects, print captions and scores, and return the content of metrics.json.

    Args:
        out: The directory for `data/`, `model/` and `eval/`.
        preset: The training preset; `tiny` needs no download.
        seed: The seed of the simulation and the training.
        overwrite: Replace an earlier demo in the output directory.
    """
    out = Path(out)
    with open_output(out, DEMO_OUTPUT, overwrite) as output:
        # Each step below overwrites its subdirectory, which may hold a real dataset or model.
        existing = [out / name for name in ("data", "model", "eval") if (out / name).exists()]
        if existing and not output.previous_files:
            raise FileExistsError(f"{existing[0]} is not from an earlier demo, so it is never replaced. Change out.")
        with output.publish() as staging_directory:
            (staging_directory / MARKER_FILE).write_text(NOTICE + "\n", "utf-8")
        print(NOTICE)
        with tempfile.TemporaryDirectory() as temporary_directory:
            source = write_simulation(Path(temporary_directory), seed=seed)
            images, captions = source / "images", source / "captions.json"
            data = prepare(
                "table",
                source / "subjects",
                out / "data",
                overwrite=True,
                simulated=True,
                images=images,
                captions=captions,
            )
        model = train(data, out / "model", preset, overwrite=True, seed=seed)
        metrics = evaluate(model, data, out / "eval", single_trials=False, metrics="fast", overwrite=True)

    lines = (out / "eval" / "predictions.jsonl").read_text("utf-8").splitlines()
    rows = [json.loads(line) for line in lines[:: max(1, len(lines) // PRINTED_CAPTION_COUNT)][:PRINTED_CAPTION_COUNT]]
    print(f"\n{'Subject':9}{'True caption':38}{'Decoded from simulated fMRI':48}Confidence")
    for row, references in zip(rows, PreparedDataset(data).captions([row["stimulus"] for row in rows])):
        print(f"{row['subject']:9}{references[0]:38}{row['caption']:48}{row['confidence']:.2f}")
    print(f"\n{format_scores(metrics['conditions']['averaged']['systems'])}")
    print(f"{ATTRIBUTION}\n{NOTICE}\nReport: {out / 'eval' / 'report.html'}")
    return metrics


def format_scores(systems: dict[str, SystemScores]) -> str:
    """Return the model's CIDEr beside the strongest control's and the shuffled one's, and its percentage of copies."""
    cider = {name: scores["mean"]["cider"] for name, scores in systems.items()}
    strongest = max((name for name in systems if name != "model"), key=lambda name: cider[name]["value"])
    return (
        f"CIDEr on test scenes: {cider['model']['value']:.0f}. "
        f"Strongest control ({LABELS[strongest]}): {cider[strongest]['value']:.0f}, "
        f"p = {cider[strongest]['p_value']:.2g}. With shuffled brains: {cider['shuffled']['value']:.0f}.\n"
        f"{systems['model']['copied']:.0f}% of the model's captions are copies of training captions."
    )
