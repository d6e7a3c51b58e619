"""Scoring speed against pycocoevalcap, and the paired test's false positives, on BrainHub's published captions."""

import json
import logging
import random
import shutil
import time
import timeit
from pathlib import Path

import numpy as np

import yomind
from benchmarks.timing import SHARED, TIME, run_python
from yomind.core.caption_overlap.scorer import OverlapScorer, tokenize_caption
from yomind.core.statistics import AdditiveScore, Resampler

BRAINHUB = SHARED / "data" / "brainhub"
PREDICTIONS, OTHER_PREDICTIONS = BRAINHUB / "umbrae_subj01.json", BRAINHUB / "umbrae_earlier_subj01.json"
REFERENCES = BRAINHUB / "references.json"

# BLEU, ROUGE-L and CIDEr with their tokenization, and no intervals.
BASELINE = """
import json, sys
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer
captions, references = (json.load(open(path)) for path in sys.argv[1:])
captions = PTBTokenizer().tokenize({key: [{"caption": text}] for key, text in captions.items()})
references = PTBTokenizer().tokenize({key: [{"caption": text} for text in group] for key, group in references.items()})
for scorer in Bleu(), Rouge(), Cider():
    scorer.compute_score(references, captions)
"""
BASELINE_METEOR = """
from nltk.translate.meteor_score import meteor_score
for key, group in references.items():
    meteor_score(map(str.split, group), captions[key][0].split())
"""


def measure(working_directory: Path, is_large: bool) -> dict[str, float]:
    if not BRAINHUB.is_dir() or not shutil.which("java"):
        logging.getLogger(__name__).warning("Skipped scoring: it needs Java and %s.", BRAINHUB)
        return {}
    command: list[str | Path] = ["-m", "yomind", "score", PREDICTIONS, REFERENCES, "--metrics", "fast"]
    baseline_time = _measure_best_time("-c", BASELINE, PREDICTIONS, REFERENCES)
    fast_time = _measure_best_time(*command)
    nltk = {}
    if not yomind.score(PREDICTIONS, REFERENCES, metrics="meteor_nltk")["skipped"]:
        nltk_baseline_time = _measure_best_time("-c", BASELINE + BASELINE_METEOR, PREDICTIONS, REFERENCES)
        nltk["the same with meteor_nltk / pycocoevalcap and NLTK"] = (
            _measure_best_time(*command, "meteor_nltk") / nltk_baseline_time
        )
    paired_time, few_resamples_time = (
        _measure_best_time(*command, "--against", OTHER_PREDICTIONS),
        _measure_best_time(*command, "--against", OTHER_PREDICTIONS, "--resamples", "100"),
    )
    base_time, tenfold_time = (
        _time_scoring_copies(working_directory, count) for count in ((10, 100) if is_large else (1, 10))
    )
    return {
        "pycocoevalcap, 982 captions (s)": baseline_time,
        "yomind score --metrics fast, with intervals (s)": fast_time,
        "yomind score --metrics fast / pycocoevalcap": fast_time / baseline_time,
        **nltk,
        "added by 10,000 resamples for intervals and paired test (s)": paired_time - few_resamples_time,
        "time for ten times the captions / time": tenfold_time / base_time,
        **_measure_false_positive_rates(),
    }


def _measure_best_time(*arguments: str | Path) -> float:
    """Return the shortest of three wall times of a new Python process."""
    return min(run_python(*arguments)[TIME] for _ in range(3))


def _time_scoring_copies(working_directory: Path, copy_count: int) -> float:
    """Return the CPU time to score copies of the test set, with words shuffled so that the n-grams are new."""
    generator = random.Random(0)

    def shuffle_words(text: str) -> str:
        return " ".join(generator.sample(words := text.split(), len(words)))

    files = [working_directory / PREDICTIONS.name, working_directory / REFERENCES.name]
    for source, target in zip((PREDICTIONS, REFERENCES), files):
        groups = {
            key: [item] if isinstance(item, str) else item for key, item in json.loads(source.read_text()).items()
        }
        copied = {
            f"{index}-{key}": list(map(shuffle_words, group))
            for index in range(copy_count)
            for key, group in groups.items()
        }
        target.write_text(json.dumps(copied))
    return min(
        timeit.repeat(
            lambda: yomind.score(*files, metrics="fast"), "gc.enable()", time.process_time, repeat=3, number=1
        )
    )


def _measure_false_positive_rates(simulation_count: int = 500) -> dict[str, float]:
    """Return how often the paired test rejects, when two real systems' captions are swapped at random."""
    references = json.loads(REFERENCES.read_text())
    scorer, stimuli, metrics = OverlapScorer(list(references.values())), list(references), ("bleu4", "cider")
    files = [json.loads(path.read_text()) for path in (PREDICTIONS, OTHER_PREDICTIONS)]
    first, second = (
        scorer.compute_scores([tokenize_caption(file[key]) for key in stimuli], np.arange(len(stimuli)))
        for file in files
    )
    generator = np.random.default_rng(0)

    def mix_systems(metric: str, mask: np.ndarray) -> AdditiveScore:
        return AdditiveScore(np.where(mask, first[metric].terms, second[metric].terms), first[metric].formula)

    rejection_counts = np.zeros(len(metrics))
    for seed in range(simulation_count):
        is_swapped = generator.random((len(stimuli), 1)) < 0.5
        pairs = [(mix_systems(metric, is_swapped), mix_systems(metric, ~is_swapped)) for metric in metrics]
        rejection_counts += (
            Resampler([""] * len(stimuli), stimuli, 999, seed + 1).compute_p_values(pairs)[:, -1] <= 0.05
        )
    return {
        f"true nulls rejected at 5%, {metric} (%)": 100 * count / simulation_count
        for metric, count in zip(metrics, rejection_counts)
    }
