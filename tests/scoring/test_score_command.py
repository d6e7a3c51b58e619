import json
import subprocess
import sys

import pytest

from yomind import score
from yomind.cli import main
from yomind.evaluation.caption_files import write_brainhub, write_predictions
from yomind.evaluation.metrics import References

REFERENCES = {7: ["A dog runs.", "The dog, running"], 8: ["A café at night"], 9: ["Two cats sleep", "None"]}
PREDICTIONS = {9: "two cats", 7: "a dog runs home", 8: ""}
EXPECTED = References(list(REFERENCES.values())).score([PREDICTIONS[key] for key in REFERENCES]).values


def build_rows(captions=PREDICTIONS, subject="s1"):
    return [{"subject": subject, "stimulus": str(key), "caption": text} for key, text in captions.items()]


def build_annotations(references=REFERENCES):
    return {
        "images": [{"id": key, "file_name": f"photo{key}.jpg"} for key in references],
        "annotations": [
            {"image_id": key, "id": 1, "caption": text} for key, texts in references.items() for text in texts
        ],
    }


def score_fast(*inputs, **options):
    return score(*inputs, metrics="fast", resamples=100, **options)


def write_text(path, text, encoding="utf-8"):
    path.write_text(text, encoding=encoding)
    return str(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("predictions", "references"),
    [
        (json.dumps(PREDICTIONS), json.dumps(REFERENCES, ensure_ascii=False)),
        ("\n\n".join(map(json.dumps, build_rows())), json.dumps(build_annotations())),
        (
            json.dumps([{"image_id": key, "caption": text} for key, text in PREDICTIONS.items()]),
            json.dumps(build_annotations()),
        ),
        (json.dumps({f"photo{key}.jpg": [text] for key, text in PREDICTIONS.items()}), json.dumps(build_annotations())),
        (
            json.dumps({f"images/Photo{key}": text for key, text in PREDICTIONS.items()}),
            json.dumps(build_annotations()),
        ),
        (
            "Stimulus;Caption\n9;two cats\n7;a dog runs home\n8;\n",
            'image,caption_1,caption_2\n7,A dog runs.,"The dog, running"\n8,A café at night,\n9,Two cats sleep,None',
        ),
    ],
)
def test_every_format_gives_the_same_scores(tmp_path, predictions, references, encoding):
    result = score_fast(
        write_text(tmp_path / "p", predictions, encoding), write_text(tmp_path / "r", references, encoding)
    )
    assert {metric: result[metric] for metric in EXPECTED} == pytest.approx(EXPECTED)


@pytest.mark.parametrize(
    ("predictions", "references", "message"),
    [
        (build_rows()[:2], REFERENCES, "1 of 3 ids are missing from the predictions: s1: 8"),
        (build_rows()[:2], build_annotations(), "1 of 3 ids are missing"),
        (build_rows() + build_rows(subject="s2")[1:], REFERENCES, "missing from the predictions: s2: 9"),
        (PREDICTIONS | {10: "a"}, REFERENCES, "missing from the references: 10"),
        (build_rows() + build_rows()[:1], REFERENCES, "Duplicate ids in the predictions: s1: 9"),
        (PREDICTIONS | {"photo7.jpg": "a"}, build_annotations(), "Duplicate ids"),
        (REFERENCES, PREDICTIONS, "predictions before the references"),
        (PREDICTIONS | {8: None}, REFERENCES, "should be text"),
        (PREDICTIONS, REFERENCES | {8: []}, "should be text"),
        (build_rows()[:2] + build_rows(subject=None)[2:], REFERENCES, "Only some rows"),
        ([{"caption": "a"}], REFERENCES, "expected"),
        ({"stimulus": "7"}, REFERENCES, "expected"),
        ([], REFERENCES, "no captions"),
    ],
)
def test_bad_input_is_refused(predictions, references, message):
    with pytest.raises(ValueError, match=message):
        score_fast(predictions, references)


@pytest.mark.parametrize(("text", "message"), [('{"7": "a", "7": "b"}', "duplicate ids"), ('{"7": "a', "cut short")])
def test_damaged_json_is_refused(tmp_path, text, message):
    with pytest.raises(SystemExit, match=message):
        main(["score", write_text(tmp_path / "p.json", text), write_text(tmp_path / "r.json", json.dumps(REFERENCES))])


@pytest.mark.parametrize("start", ["// scores\n", "# scores\n", "/* scores */ ", "```json\n"])
def test_json_with_comment_or_fence_raises_specific_error(tmp_path, start):
    (tmp_path / "candidate.json").write_text(start + '[\n  {"image_id": 1, "caption": "a dog"}\n]\n')
    with pytest.raises(ValueError, match="JSON allows no comments or Markdown fences"):
        score(tmp_path / "candidate.json", {"1": ["a dog"]})


def test_unpredicted_references_need_subset():
    extended = REFERENCES | {key: ["a dog"] for key in range(10, 20)}
    for references in (extended, build_annotations(extended)):
        result = score_fast(PREDICTIONS, references, subset=True)
        assert (result["cider"], result["stimuli"], result["reference_stimuli"]) == (
            pytest.approx(EXPECTED["cider"]),
            3,
            13,
        )
        with pytest.raises(ValueError, match="10 of 13 ids are missing.*subset"):
            score_fast(PREDICTIONS, references)


def test_score_reports_subjects_and_paired_test(tmp_path, capsys):
    empty_captions = dict.fromkeys(PREDICTIONS, "")
    write_predictions(tmp_path / "candidate.jsonl", build_rows() + build_rows(empty_captions, "s2"))
    write_predictions(tmp_path / "baseline.jsonl", build_rows(empty_captions, "s2") + build_rows(empty_captions)[::-1])
    command = ["score", str(tmp_path / "candidate.jsonl"), write_text(tmp_path / "r.json", json.dumps(REFERENCES))]
    command += ["--against", str(tmp_path / "baseline.jsonl"), "--metrics", "cider,bleu1"]
    main([*command, "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["cider"] == pytest.approx(EXPECTED["cider"] / 2)
    assert result["against"] == {"bleu1": 0, "cider": 0}
    assert result["p_value"]["cider"] == pytest.approx(0.5, abs=0.02)  # Two stimuli differ, both the same way.
    assert result["subjects"]["s2"]["p_value"]["cider"] == 1
    main(command)
    assert f"{EXPECTED['cider'] / 2:.2f}" in capsys.readouterr().out.split("mean of 2 subjects")[1]


def test_one_stimulus_has_no_interval(tmp_path, capsys):
    assert score_fast({"1": "a dog"}, {"1": ["a dog runs"]})["interval"]["rouge_l"] == [None, None]
    path = write_text(tmp_path / "p.json", '{"1": "a dog"}')
    main(["score", path, path, "--metrics", "fast"])
    assert "no interval" in capsys.readouterr().out


def test_paired_test_requires_same_ids():
    assert score_fast(build_rows(), REFERENCES, PREDICTIONS)["p_value"]["cider"] == 1
    with pytest.raises(ValueError, match="missing from the other predictions: s1: 8"):
        score_fast(build_rows(), REFERENCES, build_rows()[:2])


def test_brainhub_files_preserve_scores_and_follow_numbering(tmp_path):
    references = {str(key): texts for key, texts in REFERENCES.items()}
    write_brainhub(tmp_path, build_rows(), references)
    assert score_fast(tmp_path / "s1.json", tmp_path / "references.json")["cider"] == pytest.approx(EXPECTED["cider"])
    write_brainhub(
        tmp_path, build_rows(), references, {"0": ["a café at night. "], "1": REFERENCES[9], "2": REFERENCES[7]}
    )
    assert json.loads((tmp_path / "s1.json").read_text()) == {
        "0": PREDICTIONS[8],
        "1": PREDICTIONS[9],
        "2": PREDICTIONS[7],
    }
    with pytest.raises(ValueError, match="No single test stimulus"):
        write_brainhub(tmp_path, build_rows(), references, {"0": ["a bus"]})


def test_score_imports_no_slow_library(tmp_path):
    files = [
        write_text(tmp_path / "p.json", json.dumps(PREDICTIONS)),
        write_text(tmp_path / "r.json", json.dumps(REFERENCES)),
    ]
    for arguments in (["--help"], ["score", *files, "--metrics", "fast"]):
        command = [sys.executable, "-X", "importtime", "-m", "yomind", *arguments]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        imported = {line.split("|")[-1].strip() for line in log.splitlines()}
        assert "yomind.cli" in imported
        assert not imported & {"torch", "pandas", "scipy", "nltk"}


def test_evaluate_module_matches_references(tmp_path):
    import evaluate

    from yomind.evaluation import caption_metrics

    metric = evaluate.load(caption_metrics.PATH, cache_dir=str(tmp_path))
    actual = metric.compute(
        predictions=[PREDICTIONS[key] for key in REFERENCES], references=list(REFERENCES.values()), metrics="fast"
    )
    assert actual == EXPECTED
    assert metric.compute(predictions=["a dog"], references=["A dog."], metrics=["rouge_l"]) == {"rouge_l": 100}
