import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from yomind.core.caption_overlap.ngrams import compute_tfidf_vectors
from yomind.core.caption_overlap.scorer import OverlapScorer
from yomind.core.caption_overlap.tokenization import tokenize
from yomind.evaluation.metrics import References

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"
needs_java = pytest.mark.skipif(not shutil.which("java"), reason="needs Java")

EDGE_CASE_CAPTIONS = [
    "A man's dog doesn't bark; it's the dogs' bowl, and they've spilt it!",
    "A woman can't, won't and cannot ride -- she's gonna walk...",
    "A café in São Paulo serves crème brûlée & jalapeños.",
    'A sign reads "STOP" (in red) [sic] {twice}, or “Don’t Walk”.',
    "A 2-year-old in a black-and-white T-shirt,\nholding 2 1/2 cookies.\n",
    "A U.S. flag on St. Mary's Ave. at 5:30 p.m., near bus No. 7.",
    "A pizza costs $5.99, £4 or €5: 50% off 1,000 slices?!",
    "A B&W photo of rock 'n' roll fans in the '70s at 3 o'clock.",
    'A cat and/or dog w/ a 12" toy—maybe two… 😀',
    "A letter B. The rest is <script>alert(1)</script> from www.example.com",
    "A bench.A tree,a bush;a   lamp\tand\u00a0a 猫 :)",
    "A",
]


def tokenize_with_java(groups):
    tokenizer = pytest.importorskip("pycocoevalcap.tokenizer.ptbtokenizer").PTBTokenizer()
    return tokenizer.tokenize({n: [{"caption": text} for text in group] for n, group in enumerate(groups)})


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("The dog's owner can't swim.", "the dog 's owner ca n't swim"),
        ("A café (closed),\r\nat 5:30", "a café -lrb- closed -rrb- at 5:30"),
        ("... !? \n", "!?"),
        ("cafe\u0301", "café"),
        ("", ""),
    ],
)
def test_tokenize_returns_expected_tokens(text, tokens):
    assert tokenize(text) == tokens.split()


@needs_java
def test_tokens_match_java():
    texts = list(EDGE_CASE_CAPTIONS)
    if SHARED.is_dir():
        texts += [
            annotation["caption"]
            for annotation in json.loads((SHARED / "coco/captions.json").read_text())["annotations"]
        ]
    assert [" ".join(tokenize(text)) for text in texts] == tokenize_with_java([texts])[0]


@needs_java
def test_each_caption_matches_pycocoevalcap():
    generator = np.random.default_rng(0)
    words = " ".join(EDGE_CASE_CAPTIONS).split(" ")

    def draw_caption(index):
        start = index + generator.integers(4)
        return "A " + " ".join(words[start : start + generator.integers(1, 14)] * generator.integers(1, 3))

    indices = generator.integers(len(words), size=150)
    groups = [[draw_caption(index) for _ in range(generator.integers(2, 7))] for index in indices]
    groups[3][0] = ""
    tokens = tokenize_with_java(groups)
    references, predictions = (
        {n: group[1:] for n, group in tokens.items()},
        {n: group[:1] for n, group in tokens.items()},
    )
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    expected = {
        f"bleu{n}": pair for n, pair in enumerate(zip(*Bleu().compute_score(references, predictions, verbose=0)), 1)
    }
    expected |= {
        "rouge_l": Rouge().compute_score(references, predictions),
        "cider": Cider().compute_score(references, predictions),
    }
    scores = References([group[1:] for group in groups]).score([group[0] for group in groups])
    assert (
        OverlapScorer([group[1:] for group in groups]).compute_values([group[0] for group in groups]) == scores.values
    )
    for metric, (total, per_caption) in expected.items():
        assert scores.values[metric] == pytest.approx(100 * total, abs=1e-6)
        assert scores.per_caption(metric) == pytest.approx(100 * np.array(per_caption), abs=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("references", [[["a dog runs"], ["a cat", ""]], [[""], ["."]]])
def test_empty_captions_score_zero(references):
    assert set(References(references).score(["", " . "]).values.values()) == {0}


@pytest.mark.parametrize(
    ("references", "captions", "metrics", "message"),
    [
        (["a dog"], ["a dog"], ["cider"], "list of one or more"),
        ([["a dog"], []], ["a", "b"], ["cider"], "list of one or more"),
        ([["a dog"]], ["a", "b"], ["cider"], "2 captions for 1 stimuli"),
        ([["a dog"]], [None], ["cider"], "must be text"),
        ([["a dog"]], ["a " * 20_000], ["cider"], "limit is 20,000"),
        ([["a dog"]], ["a"], ["meteor"], "meteor_java, meteor_nltk"),
    ],
)
def test_bad_input_is_refused(references, captions, metrics, message):
    with pytest.raises(ValueError, match=message):
        References(references).score(captions, metrics)


def test_tfidf_products_are_cider_for_equal_lengths_without_repeats():
    texts = ["a dog runs on grass", "a dog runs on sand", "one cat sits on grass", "the cat sits by me"]
    vectors = compute_tfidf_vectors(texts, list("wxyz"))
    cider = References([[text] for text in texts]).score([texts[1]] * 4).per_caption("cider")
    assert 1000 * (vectors @ vectors.T).toarray()[1] == pytest.approx(cider, rel=1e-5)


def test_tfidf_counts_documents_by_stimulus():
    vectors = compute_tfidf_vectors(["red", "red", "red", "blue"], ["x", "x", "y", "y"])
    assert vectors.toarray().sum(axis=1).tolist() == [0, 0, 0, 0.5]


@pytest.mark.parametrize(
    "texts",
    [
        ("一只狗在草地上跑。", "一只狗在跑", "两辆红色汽车"),
        ("犬が芝生を走る。", "犬が走る", "赤い車です"),
        ("สุนัขวิ่งบนหญ้า", "สุนัขวิ่ง", "รถสีแดง"),
    ],
)
def test_scripts_without_spaces_are_scored_by_character(texts):
    reference, prediction, other = texts
    assert tokenize(reference) == list(reference.removesuffix("。"))
    assert References([[reference], [other]]).score([prediction, ""]).values["cider"] > 50
