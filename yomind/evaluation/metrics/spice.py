"""SPICE, by the official Java scorer."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from yomind.core.statistics import AdditiveScore, to_additive_score
from yomind.evaluation.metrics.external import (
    CaptionPair,
    MetricFailedError,
    MetricUnavailableError,
    find_coco_scorer_directory,
    run_java,
)

PARSER_JARS = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")


def score_spice(pairs: Sequence[CaptionPair], timeout: float) -> AdditiveScore:
    """Return the F-score ×100 over all scene-graph tuples, for each pair."""
    directory = find_coco_scorer_directory() / "spice"
    if not all((directory / "lib" / jar).is_file() for jar in PARSER_JARS):
        raise MetricUnavailableError(
            "needs Java 8 and Stanford CoreNLP 3.6.0: run `python -m pycocoevalcap.spice.get_stanford_models`"
        )
    # An empty caption scores zero and is not sent to the parser.
    items = [{"image_id": row, "test": caption, "refs": group} for row, (caption, group) in enumerate(pairs) if caption]
    scores = [0.0] * len(pairs)
    if not items:
        return to_additive_score(scores)
    with tempfile.TemporaryDirectory() as temporary_directory:
        input_path, output_path = Path(temporary_directory, "captions.json"), Path(temporary_directory, "scores.json")
        input_path.write_text(json.dumps(items))
        run_java(["-Xmx8G", "-jar", directory / "spice-1.0.jar", input_path, "-out", output_path, "-silent"], timeout)
        results = json.loads(output_path.read_bytes()) if output_path.exists() else []
    if len(results) != len(items):
        raise MetricFailedError(f"the Java scorer returned results for {len(results)} of {len(items)} captions")
    for result in results:
        scores[int(result["image_id"])] = 100 * float(result["scores"]["All"]["f"] or 0)
    return to_additive_score(scores)
