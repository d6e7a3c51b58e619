import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import yomind
from dataset_scripts.store import PreparedDataset
from tests.test_released_formats import FIXTURES
from tests.training.test_train import SMALL_PAPER
from yomind.cli import main
from yomind.core.caption_overlap.scorer import OverlapScorer
from yomind.trained_models.captioning import decode_captions
from yomind.trained_models.loading import load_trained_model
from yomind.transport_maps.elements import rebuild_elements


@pytest.fixture(scope="module")
def base(data, tmp_path_factory):
    return yomind.train(data, tmp_path_factory.mktemp("base"), "tiny", subjects=["sim01"], max_trials=100)


def generate_outputs(run, scenes, **options):
    betas = np.load(scenes / "subjects/sim01/betas.npy")
    trained = load_trained_model(run)
    return dict(trained.model.generate(**trained.processor(betas, "sim01"), return_dict_in_generate=True, **options))


def test_adapt_decodes_new_subject_and_preserves_existing_outputs(base, data, scenes, tmp_path):
    main(["adapt", "--model", str(base), "--data", str(data), "--output_dir", str(tmp_path), "--max_steps", "20"])
    for options in ({}, {"num_beams": 2}):
        torch.testing.assert_close(
            generate_outputs(tmp_path, scenes, **options), generate_outputs(base, scenes, **options), atol=0, rtol=0
        )

    trained, dataset = load_trained_model(tmp_path), PreparedDataset(data)
    assert trained.model.bridge.adapters["1"][1].weight.any()
    assert trained.model.config.subjects[1]["known_stimuli"] > trained.model.config.subjects[0]["known_stimuli"]
    stimuli, fmri = trained.load_test_trials(dataset, ["sim02"])[0].average_repeats()
    captions = [caption.text for caption in decode_captions(trained, "sim02", fmri)]
    scorer = OverlapScorer(dataset.captions(stimuli))
    assert scorer.compute_values(captions)["cider"] > 1.5 * scorer.compute_values(captions[1:] + captions[:1])["cider"]


def test_adapt_adds_subject_with_new_vocabulary_and_no_images(base, scenes, tmp_path):
    source = tmp_path / "source" / "lab"
    source.mkdir(parents=True)
    classes = np.arange(120) % 2
    np.save(
        source / "betas.npy",
        np.random.default_rng(0).normal(size=(120, 30)) + 2 * classes[:, None] * np.arange(30) / 30,
    )
    rows = [f"item{index},{('zebra', 'quilt')[class_index]}\n" for index, class_index in enumerate(classes)]
    (source / "trials.csv").write_text("stimulus,caption\n" + "".join(rows))
    data = yomind.prepare("table", source.parent, tmp_path / "data")
    run = yomind.adapt(base, data, tmp_path / "run", learning_rate=0.05)
    captions = [caption.text for caption in yomind.caption(run, source / "betas.npy", "lab")]
    assert np.mean([text == ("zebra", "quilt")[class_index] for text, class_index in zip(captions, classes)]) > 0.8
    torch.testing.assert_close(generate_outputs(run, scenes), generate_outputs(base, scenes), atol=0, rtol=0)


def test_adapt_trains_only_the_new_learned_input_layer(data, scenes, tmp_path):
    base = yomind.train(data, tmp_path / "base", "paper", subjects=["sim01"], max_steps=2, **SMALL_PAPER)
    run = yomind.adapt(base, data, tmp_path / "run", max_steps=4)
    torch.testing.assert_close(generate_outputs(run, scenes), generate_outputs(base, scenes), atol=0, rtol=0)
    assert load_trained_model(run).model.get_subject_input("sim02").embed.bias.any()  # it starts at zero
    assert json.loads((run / "recipe.json").read_text())["adapted_from"]["data"]["trials"].keys() == {"sim01"}


def test_adapt_preserves_test_split_and_token_limit_of_existing_subject(base, data, scenes, tmp_path):
    """It trains on the known subject's test stimuli, with far longer captions."""
    source = shutil.copytree(scenes / "subjects/sim02", tmp_path / "source" / "sim02")
    table = pd.read_csv(source / "trials.csv")
    is_training = table.split == "train"
    table.assign(
        stimulus=table.stimulus.mask(is_training, "new-" + table.stimulus), split=np.where(is_training, "test", "train")
    ).to_csv(source / "trials.csv")
    texts = {name: ["a red ball " * 10] for name in pd.read_csv(source / "trials.csv").stimulus}
    (tmp_path / "texts.json").write_text(json.dumps(texts))
    new = yomind.prepare("table", source.parent, tmp_path / "new", captions=tmp_path / "texts.json")
    trained = load_trained_model(yomind.adapt(base, new, tmp_path / "run", max_steps=2))
    assert len(trained.load_test_trials(PreparedDataset(data), ["sim01"])) == 1
    base_limit, new_limit = (entry["max_caption_tokens"] for entry in trained.model.config.subjects)
    assert base_limit < 15 and new_limit == 30


def test_adapt_rejects_invalid_settings_and_leaked_stimuli(base, run, data, scenes, tmp_path):
    with pytest.raises(ValueError, match="already knows sim01, sim02"):
        yomind.adapt(run, data, tmp_path / "out")
    for rank in (0, 100_000_000):
        with pytest.raises(ValueError, match=f"rank is {rank}; .* 1,024"):
            yomind.adapt(base, data, tmp_path / "out", rank=rank)
    with pytest.raises(ValueError, match="encoder_width was set when the model was trained"):
        yomind.adapt(base, data, tmp_path / "out", encoder_width=8)
    source = shutil.copytree(scenes / "subjects/sim02", tmp_path / "source" / "sim02")
    table = (source / "trials.csv").read_text()
    (source / "trials.csv").write_text(table.replace("test", "held").replace("train", "test").replace("held", "train"))
    leaky = yomind.prepare("table", source.parent, tmp_path / "leaky", captions=scenes / "captions.json")
    with pytest.raises(ValueError, match="was trained on .* test stimuli"):
        yomind.adapt(base, leaky, tmp_path / "out")


def test_subjects_added_together_get_separate_adapters(scenes, tmp_path):
    for name in ("first", "second"):
        shutil.copytree(scenes / "subjects/sim02", tmp_path / "source" / name)
        table = pd.read_csv(tmp_path / "source" / name / "trials.csv")
        table.assign(stimulus="new-" + table.stimulus).to_csv(tmp_path / "source" / name / "trials.csv", index=False)
    captions = {f"new-{name}": texts for name, texts in json.loads((scenes / "captions.json").read_bytes()).items()}
    (tmp_path / "captions.json").write_text(json.dumps(captions))
    dataset = yomind.prepare("table", tmp_path / "source", tmp_path / "data", captions=tmp_path / "captions.json")
    # The only step has one trial, so it trains one subject's adapter.
    options = {"max_steps": 1, "warmup_steps": 0, "per_device_train_batch_size": 1, "trials_per_caption": 1}
    adapters = load_trained_model(
        yomind.adapt(FIXTURES / "adapted", dataset, tmp_path / "run", **options)
    ).model.bridge.adapters
    assert sorted(bool(adapters[key][1].weight.any()) for key in ("2", "3")) == [False, True]
    base_adapter = load_trained_model(FIXTURES / "adapted").model.bridge.adapters["1"]
    torch.testing.assert_close(adapters["1"].state_dict(), base_adapter.state_dict(), rtol=0, atol=0)


def test_texts_and_regions_are_inherited_recorded_per_subject_and_verified(data, scenes, tmp_path):
    dataset, text_file = PreparedDataset(data), tmp_path / "texts.json"
    text_file.write_text(json.dumps({name: f"a zebra {name}" for name in dataset.stimuli}))
    options = {"max_steps": 1, "max_trials": 40}
    settings = {"subjects": ["sim01"], "regions": ["colour"], "descriptions": text_file}
    base = yomind.train(data, tmp_path / "base", "tiny", **settings, **options)

    def get_words(trained, subject):
        elements = rebuild_elements(trained, dataset, dataset.stimuli[:1], subjects=[subject])
        return [word.spelling for word in elements.words[dataset.stimuli[0]][:2]]

    inheriting = load_trained_model(yomind.adapt(base, data, tmp_path / "inheriting", **options))
    assert set(inheriting.model.config.subjects[1]["patch_names"]) == {"colour"}
    assert get_words(inheriting, "sim01") == get_words(inheriting, "sim02") == ["a", "zebra"]

    overriding = load_trained_model(yomind.adapt(base, data, tmp_path / "overriding", descriptions="", **options))
    assert get_words(overriding, "sim01") == ["a", "zebra"] != get_words(overriding, "sim02")
    with pytest.raises(ValueError, match="different texts"):
        rebuild_elements(overriding, dataset, dataset.stimuli[:1])

    # Other images under the same names must not get the model's descriptions.
    rng = np.random.default_rng(0)
    (tmp_path / "images").mkdir()
    for name in dataset.stimuli:
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(tmp_path / "images" / name)
    unrelated = yomind.prepare("table", scenes / "subjects", tmp_path / "unrelated", images=tmp_path / "images")
    with pytest.raises(ValueError, match="trained on none of those stimuli"):
        yomind.adapt(base, unrelated, tmp_path / "colliding")

    text_file.write_text(json.dumps(dict.fromkeys(dataset.stimuli, "a quilt")))
    for subject in ("sim01", "sim02"):
        with pytest.raises(ValueError, match="texts.json, whose content has changed"):
            get_words(inheriting, subject)
    with pytest.raises(ValueError, match="content has changed"):
        yomind.adapt(base, data, tmp_path / "changed")
