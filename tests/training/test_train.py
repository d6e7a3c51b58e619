import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel

import yomind
from dataset_scripts.store import PreparedDataset
from tests.data import trees
from tests.hub_server import HubServer
from yomind.cli import main
from yomind.demo.simulation import write_simulation
from yomind.semantics import clip
from yomind.trained_models.captioning import decode_captions
from yomind.trained_models.loading import load_trained_model
from yomind.training.examples import TrialSampler
from yomind.training.language import END, load_language_model, normalize_caption

SHORT_TRAINING = {"max_steps": 4, "disable_tqdm": True}
SMALL_PAPER = {"language_model": "random", "clip": "random", "feature_width": 16, "encoder_width": 16}
SMALL_PAPER |= {"encoder_layers": 1, "encoder_heads": 2, "decoder_width": 16, "decoder_layers": 1, "decoder_heads": 2}


def test_model_directory_has_recipe_log_and_card(run):
    record = json.loads((run / "recipe.json").read_text())
    assert (record["preset"], record["seed"], record["versions"]["torch"]) == (
        "tiny",
        42,
        torch.__version__.split("+")[0],
    )
    log = [json.loads(line) for line in (run / "training_log.jsonl").read_text().splitlines()]
    steps = [row for row in log if "loss" in row]
    assert steps[-1]["caption_loss"] < steps[0]["caption_loss"]
    assert {"alignment_loss", "plan_entropy", "kept_mass"} < steps[0].keys()
    assert record["chosen_step"] == min((row["eval_loss"], row["step"]) for row in log if "eval_loss" in row)[1]
    results = {
        result.metric_type: result.metric_value for result in ModelCard.load(run / "README.md").data.eval_results
    }
    assert results["cider"] == round(record["validation"]["scores"]["model"]["cider"], 2) > results["cider_shuffled"]
    assert not (run / "checkpoints").exists() and not list(run.glob("*.bin"))


def test_training_needs_no_test_file_and_is_repeatable(data, run, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    manifest = json.loads((copy / "yomind.json").read_text())
    for subject in manifest["subjects"].values():
        for shard in subject["trials"]["test"]:
            (copy / shard["path"]).unlink()
    retrained = yomind.train(copy, tmp_path / "run", "tiny", disable_tqdm=True)
    assert (retrained / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def language_model(data, tmp_path_factory):
    """A small GPT-2 that is trained on the training captions. A frozen random one cannot write them."""
    dataset, directory = PreparedDataset(data), tmp_path_factory.mktemp("gpt2")
    captions = dataset.captions(sorted(set(dataset.trials("sim01", "train").stimulus)))
    tokenizer = load_language_model("random", captions).tokenizer
    tokenizer.pad_token = END
    texts = [f"{END}This image shows{normalize_caption(text)}{END}" for group in captions for text in group]
    ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(tokenizer), n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    gpt2 = GPT2LMHeadModel(config).eval()
    optimizer = torch.optim.Adam(gpt2.parameters(), 0.01)
    for batch in ids[torch.randint(len(ids), (100, 16))]:
        optimizer.zero_grad()
        gpt2(batch, labels=batch).loss.backward()
        optimizer.step()
    gpt2.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize("preset", ["paper", "mindgpt", "mindsa"])
def test_published_presets_reduce_both_losses(preset, data, scenes, tmp_path):
    options = SMALL_PAPER | SHORT_TRAINING | {"max_steps": 10, "learning_rate": 0.01, "logging_steps": 1}
    run = yomind.train(data, tmp_path / "run", preset, **options)
    log = [row for row in map(json.loads, (run / "training_log.jsonl").read_text().splitlines()) if "loss" in row]
    assert log[-1]["alignment_loss"] < log[0]["alignment_loss"] and log[-1]["caption_loss"] < log[0]["caption_loss"]
    betas = np.load(scenes / "subjects/sim01/betas.npy")[:40]
    assert np.array_equal(load_trained_model(run).processor(betas, subject="sim01")["fmri"], betas)  # drift is retained


@pytest.mark.parametrize("preset", ["paper", "mindgpt", "mindsa"])
def test_published_presets_write_sentences_with_a_pretrained_gpt2(preset, language_model, data, tmp_path):
    options = SMALL_PAPER | {"language_model": language_model, "max_steps": 1}
    trained = load_trained_model(yomind.train(data, tmp_path / "run", preset, subjects=["sim01"], **options))
    dataset = PreparedDataset(data)
    fmri = trained.load_test_trials(dataset)[0].average_repeats().fmri
    references = [text for texts in dataset.captions(dataset.stimuli) for text in texts]
    vocabulary = {word for text in references for word in normalize_caption(text).split()}
    # One step is too few for correct captions, but each must continue the prompt in the dataset's words.
    for text, _ in decode_captions(trained, "sim01", fmri):
        assert len(text.split()) >= 3 and vocabulary.issuperset(text.split()), text


def test_dir_preset_trains_on_convex_mixtures_within_a_category(tmp_path, monkeypatch):
    names = {
        "Training": [f"n0000000{category}_{index}" for category in range(1, 9) for index in (1, 2, 3)],
        "Test": ["n00000009_1"],
    }
    data = yomind.prepare(
        "dir", trees.write_dir_tree(tmp_path / "source", names=names), tmp_path / "data", subjects=[3]
    )
    targets = tmp_path / "targets.json"
    targets.write_text(json.dumps({name: f"a photo of {name[:9]}" for name in names["Training"] + names["Test"]}))
    trials = PreparedDataset(data).trials("sub-03", "train")
    mixtures, sample_trial = [], TrialSampler.sample_trial

    def record_weights(sampler, trial, rng):
        with monkeypatch.context() as patch:  # with one-hot trials, a mixture equals its weights
            patch.setattr(sampler, "read_values", lambda rows: torch.eye(len(trials))[rows])
            mixtures.append((trial, sample_trial(sampler, trial, rng).values))
        return sample_trial(sampler, trial, rng)

    monkeypatch.setattr(TrialSampler, "sample_trial", record_weights)
    trained = load_trained_model(
        yomind.train(data, tmp_path / "run", "dir", targets=targets, **SMALL_PAPER, max_steps=2)
    )
    assert trained.model.config.get_subject()["patch_names"] == ["V1", "V2", "V3", "V4", "LOC", "FFA", "PPA"]
    stimulus_counts = []
    for trial, weights in mixtures:
        stimuli = {trials.stimulus[row] for row in weights.nonzero()[:, 0].tolist()}
        assert {name[:9] for name in stimuli} == {trials.stimulus[trial][:9]}
        assert weights.sum() == pytest.approx(1) and weights.min() == 0 and weights.argmax() == trial
        stimulus_counts.append(len(stimuli))
    assert min(stimulus_counts) == 1 < max(stimulus_counts)


def test_model_without_recipe_has_no_default_clip(run, tmp_path):
    assert load_trained_model(run).get_clip_name() == "random"
    trained = load_trained_model(shutil.copytree(run, tmp_path / "model", ignore=shutil.ignore_patterns("recipe.json")))
    assert trained.get_clip_name("hf-hub:lab/clip") == "hf-hub:lab/clip"
    assert trained.get_recipe("sim01").max_trials is None
    with pytest.raises(ValueError, match="has no recipe.json, so the CLIP"):
        trained.get_clip_name()


@pytest.mark.parametrize("preset", ["tiny", "paper"])
def test_bfloat16_training_learns_and_saves_unrounded_weights(preset, data, tmp_path, monkeypatch):
    monkeypatch.setattr(clip, "get_fast_dtype", lambda device: torch.bfloat16)
    options = (SMALL_PAPER if preset == "paper" else {}) | SHORT_TRAINING | {"learning_rate": 0.01, "logging_steps": 1}
    texts = {name: [f"{preset} {name}"] for name in PreparedDataset(data).stimuli}  # new text, so that CLIP runs
    (tmp_path / "texts.json").write_text(json.dumps(texts))
    run = yomind.train(data, tmp_path / "run", preset, bf16=True, descriptions=tmp_path / "texts.json", **options)
    log = [row for row in map(json.loads, (run / "training_log.jsonl").read_text().splitlines()) if "loss" in row]
    assert log[-1]["caption_loss"] < log[0]["caption_loss"]
    frozen = load_file(run / "model.safetensors")["decoder.blocks.0.mlp_in.weight"]
    assert frozen.dtype == torch.float32 and not torch.equal(frozen, frozen.bfloat16().float())


def test_flags_reach_the_model_recipe_and_trainer(data, tmp_path):
    flags = "--preset tiny --subjects sim02 --regions shape place --max_trials 64 --num_patches 3 --alignment none"
    flags += " --remove_drift false --num_train_epochs 2 --per_device_train_batch_size 32 --save_strategy epoch"
    main(["train", "--data", str(data), "--output_dir", str(tmp_path / "run"), *flags.split()])
    trained = load_trained_model(tmp_path / "run")
    (subject,) = trained.model.config.subjects
    assert (subject["voxels"], sum(subject["patch_sizes"]), len(subject["patch_sizes"])) == (168, 84, 3)
    assert (trained.training_record.steps, trained.training_record.data.trials) == (4, {"sim02": 64})
    assert not trained.processor.remove_drift and not hasattr(trained.model.alignment, "dustbin")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"subjects": ["sim09"]}, "no subject 'sim09'"),
        ({"regions": ["V1"]}, "the regions are position, colour"),
        ({"num_patches": 1000}, "160 voxels cannot fill 1000 patches"),
        ({"label_smoothing_factor": 0.1}, "trains only with 0.0"),
        ({"voxel_scaling": "unit_length"}, "needs centered voxels"),
        ({"max_trials": 2}, "at least 3"),
        ({"clip": "ViT-B-32"}, "hf-hub:OWNER/NAME"),
    ],
)
def test_invalid_settings_are_rejected(options, message, data, tmp_path):
    with pytest.raises(ValueError, match=message):
        yomind.train(data, tmp_path / "run", "tiny", **options)


def test_overwrite_preserves_user_files_logs_and_requested_checkpoints(data, run, tmp_path):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))  # as if written by 0.1.0
    names = ("analysis.py", "model_backup.safetensors", "checkpoints/runs/events", "checkpoints/checkpoint-best/a")
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("user")
    with pytest.raises(FileExistsError, match="overwrite"):
        yomind.train(data, tmp_path, "tiny", **SHORT_TRAINING)
    yomind.train(data, tmp_path, "tiny", overwrite=True, save_total_limit=10, **SHORT_TRAINING)
    assert {(tmp_path / name).read_text() for name in names} == {"user"}
    checkpoints = [load_trained_model(tmp_path / f"checkpoint-{step}") for step in (1, 2, 3, 4)]
    assert [checkpoint.training_record.chosen_step for checkpoint in checkpoints] == [1, 2, 3, 4]
    final_weights = (tmp_path / "model.safetensors").read_bytes()
    matches = [path.parent.name for path in tmp_path.glob("*/model.safetensors") if path.read_bytes() == final_weights]
    assert matches == [f"checkpoint-{load_trained_model(tmp_path).training_record.chosen_step}"]


@pytest.mark.parametrize(
    "name",
    ["README.md", "config.json", "encoder.py", "checkpoints", "checkpoints/run.json", "checkpoints/checkpoint-1/a"],
)
def test_colliding_user_file_is_refused_even_with_overwrite(name, data, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"lr": 0.1}')
    with pytest.raises(FileExistsError, match="never replaced"):
        yomind.train(data, tmp_path, "tiny", overwrite=True, **SHORT_TRAINING)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ['{"lr": 0.1}']


def test_other_voxels_and_seen_stimuli_are_refused(run, scenes, tmp_path):
    def prepare_dataset(name, source):
        inputs = {"images": source / "images", "captions": source / "captions.json"}
        return PreparedDataset(yomind.prepare("table", source / "subjects", tmp_path / name, **inputs))

    trained = load_trained_model(run)
    other_subjects = write_simulation(tmp_path / "seed", stimuli=120, subjects=2, voxels=160, seed=1)
    with pytest.raises(ValueError, match="other voxels .* spreads correlate"):
        trained.load_test_trials(prepare_dataset("other", other_subjects))

    rescaled = shutil.copytree(scenes, tmp_path / "scaled")
    np.save(path := rescaled / "subjects/sim01/betas.npy", 300 * np.load(path))
    with pytest.raises(ValueError, match=r"vary 3\d\d times|vary 29\d times"):
        trained.load_test_trials(prepare_dataset("units", rescaled))

    swapped = shutil.copytree(scenes, tmp_path / "swapped")
    for table in swapped.glob("subjects/*/trials.csv"):
        table.write_text(table.read_text().replace("test", "held").replace("train", "test").replace("held", "train"))
    with pytest.raises(ValueError, match="trained on 102 of the 102 test stimuli"):
        trained.load_test_trials(prepare_dataset("leak", swapped))


@pytest.mark.parametrize(
    ("caption", "expected"),
    [("A dog.\n", " a dog"), ("A DOG RUNS", " a dog runs"), ("TV on a wall. It is off.", " TV on a wall. It is off")],
)
def test_captions_are_normalized(caption, expected):
    assert normalize_caption(caption) == expected


ROUND_TRIP = """
import numpy as np, yomind
from huggingface_hub import HfApi
from transformers import AutoModel, pipeline
run, betas = yomind.train({data!r}, {run!r}, "tiny", max_steps=3, push_to_hub="lab/model"), {betas!r}
local = [caption.text for caption in yomind.caption(run, betas, "sim01")]
assert [caption.text for caption in yomind.caption("lab/model", betas, "sim01")] == local
piped = pipeline("fmri-to-text", model="lab/model", trust_remote_code=True)(betas, subject="sim01")
assert [row["caption"] for row in piped] == local
AutoModel.from_pretrained("lab/model", trust_remote_code=True).push_to_hub("lab/retrained")
assert HfApi().repo_info("lab/model").private and HfApi().repo_info("lab/retrained").private
assert set(HfApi().list_repo_files("lab/model")) - {{".gitattributes"}} == {{path.name for path in run.glob('[!.]*')}}
print("same", len(local))
"""


def test_pushed_model_is_private_and_loads_by_id(data, scenes, tmp_path):
    np.save(betas := tmp_path / "betas.npy", np.load(scenes / "subjects/sim01/betas.npy")[:25])
    with HubServer(tmp_path) as hub:
        assert "same 25" in hub.run(ROUND_TRIP.format(data=str(data), run=str(tmp_path / "run"), betas=str(betas)))
