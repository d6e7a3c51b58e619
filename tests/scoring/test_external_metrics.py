import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from yomind.cli import main
from yomind.core.caption_overlap.tokenization import tokenize
from yomind.evaluation.comparison import Comparison
from yomind.evaluation.metrics import References, spice
from yomind.evaluation.metrics.external import MetricFailedError

BRAINHUB = Path(__file__).resolve().parents[3] / "shared" / "data" / "brainhub"
REFERENCES = [["a sofa by the auto", "children ran home"], ["two big dogs are playing"], ["a café with geese"]]
CAPTIONS = ["a couch near a car", "", "a goose in the café"]

# BLEU-1, BLEU-4, Java METEOR, ROUGE-L and CIDEr from pycocoevalcap 1.2, then METEOR from NLTK 3.10.
EXPECTED_SCORES = {
    "umbrae": [59.44, 19.03, 19.45, 43.71, 61.06, 38.20],
    "umbrae_earlier": [57.84, 17.17, 18.70, 42.14, 53.87, 36.28],
    "braincap": [55.96, 14.51, 16.68, 40.69, 41.30, 33.31],
    "sdrecon": [36.21, 3.43, 10.03, 25.13, 13.83, 19.33],
}


@pytest.fixture
def wordnet():
    nltk = pytest.importorskip("nltk")
    if not any(list(Path(directory).glob("corpora/wordnet*")) for directory in nltk.data.path):
        pytest.skip("needs WordNet: python -m nltk.downloader wordnet")
    return nltk.corpus.wordnet


@pytest.fixture
def fake_java(tmp_path, monkeypatch):
    """Puts a Python script on the PATH as `java`, and empty files in place of SPICE's parser."""
    if sys.platform == "win32":
        pytest.skip("needs scripts that run as programs")
    (tmp_path / "spice/lib").mkdir(parents=True)
    for jar in spice.PARSER_JARS:
        (tmp_path / "spice/lib" / jar).touch()
    monkeypatch.setattr(spice, "find_coco_scorer_directory", lambda: tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))

    def install_script(code):
        (tmp_path / "java").write_text(f"#!{sys.executable}\nimport json, sys, time\n{code}\n")
        (tmp_path / "java").chmod(0o755)

    return install_script


@pytest.mark.skipif(not BRAINHUB.is_dir() or not shutil.which("java"), reason="needs ../shared/data and Java")
def test_published_captions_match_reference_scorers(wordnet):
    pytest.importorskip("pycocoevalcap")
    references = json.loads((BRAINHUB / "references.json").read_text())
    files = {name: json.loads((BRAINHUB / f"{name}_subj01.json").read_text()) for name in EXPECTED_SCORES}
    captions = {name: [file[key] for key in references] for name, file in files.items()}
    captions["copy or empty"] = [group[0] if n % 2 else "" for n, group in enumerate(references.values())]
    metrics = ["bleu1", "bleu4", "meteor_java", "rouge_l", "cider", "meteor_nltk"]
    scores = Comparison(["subj01"] * 982, list(references), captions, references, metrics).scores
    for name, expected in EXPECTED_SCORES.items():
        assert [scores[name].values[metric] for metric in metrics] == pytest.approx(expected, abs=0.0051)
    assert scores["copy or empty"].per_caption("meteor_java") == pytest.approx([0, 100] * 491)


def test_meteor_nltk_matches_nltk(wordnet):
    from nltk.translate.meteor_score import meteor_score

    expected = [meteor_score(map(tokenize, group), tokenize(text)) for group, text in zip(REFERENCES, CAPTIONS)]
    scores = References(REFERENCES).score(CAPTIONS, ["meteor_nltk"])
    assert scores.per_caption("meteor_nltk") == pytest.approx(100 * np.array(expected))


def test_meteor_nltk_raises_on_timeout(wordnet):
    with pytest.raises(MetricFailedError, match="meteor_nltk failed.*time limit"):
        References(REFERENCES).score(CAPTIONS, ["meteor_nltk"], 1e-9)


def test_missing_software_skips_only_its_metrics(tmp_path, monkeypatch):
    pytest.importorskip("pycocoevalcap")
    nltk = pytest.importorskip("nltk")
    monkeypatch.setattr(nltk.data, "path", [])
    # The shared reader stays loaded after any earlier test has used it.
    reader = nltk.corpus.util.LazyCorpusLoader("wordnet", nltk.corpus.reader.WordNetCorpusReader, None)
    monkeypatch.setitem(vars(sys.modules["nltk.corpus"]), "wordnet", reader)
    monkeypatch.setattr(spice, "find_coco_scorer_directory", lambda: tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    scores = References(REFERENCES).score(CAPTIONS, ["all"])
    assert scores.values == References(REFERENCES).score(CAPTIONS).values
    assert "install a Java runtime" in scores.skipped["meteor_java"]
    assert "nltk.downloader wordnet" in scores.skipped["meteor_nltk"]
    assert "get_stanford_models" in scores.skipped["spice"]


def test_spice_results_are_joined_by_id(fake_java):
    fake_java(
        "items = json.load(open(sys.argv[sys.argv.index('-jar') + 2]))\n"
        "overlap = lambda item: len(set(item['test'].split()) & set(item['refs'][0].split())) / 10\n"
        "rows = [{'image_id': item['image_id'], 'scores': {'All': {'f': overlap(item)}}} for item in items[::-1]]\n"
        "json.dump(rows, open(sys.argv[sys.argv.index('-out') + 1], 'w'))"
    )
    assert References(REFERENCES).score(CAPTIONS, ["spice"]).per_caption("spice") == pytest.approx([10, 0, 20])


@pytest.mark.parametrize("metric", ["meteor_java", "spice"])
@pytest.mark.parametrize(
    ("code", "timeout", "reason"),
    [("time.sleep(60)", 0.2, "time limit"), ("sys.exit('no heap')", 60, "no heap"), ("", 60, "returned results for 0")],
)
def test_score_exits_with_error_if_scorer_fails(fake_java, tmp_path, metric, code, timeout, reason):
    pytest.importorskip("pycocoevalcap")
    fake_java(code)
    (path := tmp_path / "captions.json").write_text('{"1": "a dog"}')
    with pytest.raises(SystemExit, match=f"{metric} failed.*{reason}"):
        main(["score", str(path), str(path), "--time_limit", str(timeout), "--metrics", f"cider,{metric}"])
