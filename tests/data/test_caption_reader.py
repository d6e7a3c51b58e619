"""Every layout of caption file gives the same captions to `prepare` and the same scores to `score`."""

import json

import numpy as np
import pandas as pd
import pytest

from dataset_scripts import caption_reader, captions
from dataset_scripts.captions import match_names, read_captions
from yomind import score

CAPTIONS = {"a.jpg": ["A dog's bone", 'A "big" dog, running'], "b.jpg": ["A cat sleeps"]}
PAIRS = [(name, text) for name, texts in CAPTIONS.items() for text in texts]
IMAGE_IDS = {"a.jpg": 7, "b.jpg": 8}
PREDICTIONS = {"a.jpg": "a big dog", "b.jpg": "a cat"}


def format_csv(rows, columns, **options):
    return pd.DataFrame(rows, columns=columns).to_csv(index=False, **options)


WIDE_ROWS = [(name, *texts, None)[:3] for name, texts in CAPTIONS.items()]
KARPATHY_IMAGES = [
    {
        "filename": name,
        "imgid": 0,
        "cocoid": IMAGE_IDS[name],
        "sentences": [{"raw": text, "tokens": []} for text in texts],
    }
    for name, texts in CAPTIONS.items()
]
LAYOUTS = {
    "python lists": format_csv(CAPTIONS.items(), ["file_name", "captions"]),
    "numpy arrays": format_csv([(name, np.array(texts)) for name, texts in CAPTIONS.items()], ["image", "caption"]),
    "json lists": format_csv([(name, json.dumps(texts)) for name, texts in CAPTIONS.items()], ["filename", "raw"]),
    "padded with NA": format_csv(WIDE_ROWS, ["id", "caption_0", "caption_1"], na_rep="NA"),
    "renamed duplicates": format_csv(WIDE_ROWS, ["stim_file", "caption", "caption.1"]),
    "empty reference": format_csv([*PAIRS, ("b.jpg", "")], ["video_id", "description"]),
    "flickr30k": format_csv(
        [(name, 0, text) for name, text in PAIRS], ["image_name", "comment_number", "comment"], sep="|"
    ),
    "flickr8k": "".join(f"{name}#{index}\t{text}\n" for index, (name, text) in enumerate(PAIRS)),
    "id and name": json.dumps(
        [{"image_id": IMAGE_IDS[name], "file_name": name, "caption": text} for name, text in PAIRS]
    ),
    "nested": json.dumps({name: {"annotator": [*texts, None, ""]} for name, texts in CAPTIONS.items()}),
    "karpathy": json.dumps({"dataset": "coco", "images": KARPATHY_IMAGES}),
    "msr-vtt": json.dumps({"videos": [], "sentences": [{"video_id": name, "caption": text} for name, text in PAIRS]}),
    "textcaps": json.dumps({"data": [{"image_name": name, "caption_str": text} for name, text in PAIRS]}),
}


def compute_cider(predictions, references):
    return score(predictions, references, metrics="cider", resamples=100)["cider"]


@pytest.fixture
def write_file(tmp_path):
    def write(text):
        (tmp_path / "file").write_text(text, "utf-8")
        return tmp_path / "file"

    return write


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_equal_captions_and_scores(layout, write_file):
    path = write_file(LAYOUTS[layout])
    assert read_captions(path) == CAPTIONS
    assert compute_cider(PREDICTIONS, path) == compute_cider(PREDICTIONS, CAPTIONS) > 0


@pytest.mark.parametrize("layout", ["karpathy", "id and name"])
def test_predictions_may_use_the_image_id(layout, write_file):
    predictions = [{"image_id": IMAGE_IDS[name], "caption": text} for name, text in PREDICTIONS.items()]
    assert compute_cider(predictions, write_file(LAYOUTS[layout])) == compute_cider(PREDICTIONS, CAPTIONS)


def test_image_id_of_several_files_matches_none(write_file):
    path = write_file(format_csv([(name, 1, text) for name, text in PAIRS], ["file_name", "image_id", "caption"]))
    assert read_captions(path) == CAPTIONS
    with pytest.raises(ValueError, match="missing from"):
        score([{"image_id": 1, "caption": "a dog"}], path, metrics="cider", subset=True)


@pytest.mark.parametrize("column", ["prediction", "Predicted Caption", "generated_text"])
def test_prediction_column_takes_precedence_over_caption_column(column, write_file):
    rows = [(name, CAPTIONS[name][0], text) for name, text in PREDICTIONS.items()]
    path = write_file(format_csv(rows, ["stimulus", "caption", column]))
    assert compute_cider(path, CAPTIONS) == compute_cider(PREDICTIONS, CAPTIONS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a.jpg": "first", "a.jpg": "second"}', "duplicate ids or keys: a.jpg"),
        ("stimulus,caption\na,\"['A dog', 'A ca\"\n", "line 2: .* is not a complete list"),
        ("stimulus,caption,reference\na,A dog,A cat\n", "both 'caption' and 'reference'"),
        ("stimulus,caption\n,A dog\n", "line 2 has no stimulus"),
        ('{"a.jpg": {"url": "a/b", "licence": "none"}}', "should be text"),
        ("[" * 200_000, "file"),
    ],
    ids=range(6),
)
def test_ambiguous_files_are_rejected(text, message, write_file):
    with pytest.raises(ValueError, match=message):
        read_captions(write_file(text))


def test_oversized_file_is_rejected(write_file, monkeypatch):
    monkeypatch.setattr(caption_reader, "MAX_CAPTION_FILE_BYTES", 10)
    with pytest.raises(ValueError, match="file has 11 bytes, and the limit is 10"):
        read_captions(write_file("x" * 11))


def test_name_matching_is_linear(monkeypatch):
    calls, normalize_text = [], captions.normalize_text
    monkeypatch.setattr(captions, "normalize_text", lambda name: calls.append(name) or normalize_text(name))
    expected = {f"root/{index}/image.jpg": f"{index}/image.jpg" for index in range(300)}
    assert match_names(expected.values(), expected) == expected
    assert len(calls) < 20 * len(expected)
