import json

import numpy as np
import pytest

import yomind
from dataset_scripts.records import SPLITS
from dataset_scripts.store import PreparedDataset
from yomind.cli import main
from yomind.semantics.clusters import embed_with_available_texts


def test_each_topic_is_in_exactly_one_split(scenes, tmp_path):
    names = sorted(json.loads((scenes / "captions.json").read_text()))
    topics = ["dog", "red train", "pizza slice", "tall clock tower", "kite", "surfer on a wave", "cat", "zebra herd"]
    (tmp_path / "topics.json").write_text(json.dumps({name: topics[index % 8] for index, name in enumerate(names)}))
    data = yomind.prepare("table", scenes / "subjects", tmp_path / "data", captions=tmp_path / "topics.json")
    main(f"resplit --data {data} --out {tmp_path / 'new'} --clip random --test_share 0.2".split())
    resplit_data = PreparedDataset(tmp_path / "new")
    for subject in resplit_data.subjects:
        trials = [resplit_data.trials(subject, split) for split in SPLITS]
        split_topics = [{captions[0] for captions in resplit_data.captions(part.stimulus)} for part in trials]
        assert [len(part) for part in split_topics] == [5, 1, 2] and set().union(*split_topics) == set(topics)
        assert sum(map(len, trials)) == 240


def test_a_model_of_the_old_split_is_refused_on_the_new_one(run, data, tmp_path):
    resplit_data = yomind.hold_out_clusters(data, tmp_path / "new", clusters=12, clip="random")
    with pytest.raises(ValueError, match="was trained on"):
        yomind.evaluate(run, resplit_data, tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"clusters": 2}, "3 or more"), ({"test_share": 0.96}, "less than 1"), ({"test_share": 0.9}, "would have no")],
)
def test_impossible_splits_are_refused(data, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        yomind.hold_out_clusters(data, tmp_path / "new", **{"clusters": 3, "clip": "random"} | options)
    with pytest.raises(ValueError, match="the dataset itself"):
        yomind.hold_out_clusters(data, data, overwrite=True)


def test_one_missing_caption_does_not_discard_the_others(scenes, data, tmp_path):
    complete = PreparedDataset(data)
    captions = dict(zip(complete.stimuli[1:], complete.captions(complete.stimuli[1:])))
    (tmp_path / "captions.json").write_text(json.dumps(captions))
    options = {"images": scenes / "images", "captions": tmp_path / "captions.json"}
    partial = PreparedDataset(yomind.prepare("table", scenes / "subjects", tmp_path / "data", **options))
    expected, actual = (embed_with_available_texts(dataset, None, "random") for dataset in (complete, partial))
    np.testing.assert_allclose(actual[1:], expected[1:], atol=1e-6)
    image_features, text_features = np.split(actual[0], 2)
    np.testing.assert_allclose(image_features, np.split(expected[0], 2)[0], atol=1e-6)
    np.testing.assert_allclose(text_features, np.split(expected[1:].mean(0), 2)[1], atol=1e-6)
