import csv
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import yomind
from dataset_scripts.store import PreparedDataset
from tests.data.trees import PREPARED
from yomind.ablation import trainings
from yomind.ablation.rows import build_rows
from yomind.cli import main
from yomind.core.split_assessment import assess_split
from yomind.training.recipe import resolve_settings

TRAINING = {"max_steps": 4, "disable_tqdm": True}
SMALL_SETTINGS = {"preset": "tiny", "metrics": "fast", "subjects": ["sim01"], **TRAINING}
TWO_ROWS = {"rows": ["transport", "none"], "seeds": [0, 1], **SMALL_SETTINGS}


@pytest.fixture(scope="module")
def finished_ablation(data, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ablation")
    return output_directory, yomind.ablate("alignment", data, output_directory, **TWO_ROWS)


@pytest.fixture
def train_calls(monkeypatch):
    """The output directory of each call of `train`."""
    calls = []
    monkeypatch.setattr(
        trainings, "train", lambda *args, **kwargs: calls.append(args[1]) or yomind.train(*args, **kwargs)
    )
    return calls


def test_row_scores_equal_those_of_train_and_evaluate(finished_ablation, data, tmp_path):
    output_directory, result = finished_ablation
    run = yomind.train(data, tmp_path / "run", "tiny", alignment="none", seed=1, subjects=["sim01"], **TRAINING)
    scores = yomind.evaluate(
        run, data, tmp_path / "out", controls=False, metrics="fast", single_trials=False, resamples=100
    )["conditions"]["averaged"]["systems"]
    assert (tmp_path / "out/predictions.jsonl").read_text() == (
        output_directory / "runs/none/seed1/predictions.jsonl"
    ).read_text()
    row = result["rows"]["none"]
    assert row["cider_by_seed"][1] == pytest.approx(scores["model"]["mean"]["cider"]["value"])
    assert row["scores"]["cider"]["value"] == pytest.approx(sum(row["cider_by_seed"]) / 2)
    assert 0 < row["scores"]["cider"]["p_value"] <= 1
    assert "p_value" not in result["rows"]["transport"]["scores"]["cider"]
    assert "| none (not converged) | none |" in (output_directory / "table.md").read_text("utf-8")
    with (output_directory / "table.csv").open() as file:
        assert float(list(csv.DictReader(file))[1]["cider_low"]) == row["scores"]["cider"]["low"]
    assert not list(output_directory.rglob("*.safetensors"))


def test_finished_trainings_are_reused_and_changed_settings_refused(
    finished_ablation, data, scenes, tmp_path, train_calls, capsys
):
    output_directory = shutil.copytree(
        finished_ablation[0], tmp_path / "out", ignore=shutil.ignore_patterns(".*")
    )  # as if written by 0.1.0
    command = (
        f"ablate alignment --data {data} --out {output_directory} --preset tiny --metrics fast --subjects sim01".split()
    )
    main([*command, "--max_steps", "4", "--rows", "transport", "none", "--seeds", "0", "1"])
    assert capsys.readouterr().out == (finished_ablation[0] / "table.md").read_text("utf-8")
    with pytest.raises(SystemExit, match="differ in max_steps"):
        main([*command, "--max_steps", "5", "--rows", "global"])
    other = yomind.prepare("table", scenes / "subjects", tmp_path / "other", captions=scenes / "captions.json")
    with pytest.raises(FileExistsError, match="differ in data"):
        yomind.ablate("alignment", other, output_directory, **TWO_ROWS)
    assert not train_calls
    yomind.ablate(
        "alignment", data, output_directory, **SMALL_SETTINGS, rows=["none", "uniform"], seeds=[0], keep_models=True
    )
    assert len(train_calls) == 2 and len(list(output_directory.glob("runs/*/seed0/model/config.json"))) == 2
    (output_directory / "runs/none/seed1/notes.txt").write_text("user")
    yomind.ablate(
        "alignment",
        data,
        output_directory,
        **SMALL_SETTINGS | {"max_steps": 2},
        rows=["none"],
        seeds=[0],
        overwrite=True,
    )
    assert (output_directory / "runs/none/seed1/notes.txt").read_text() == "user" and not list(
        output_directory.rglob("*.safetensors")
    )
    assert (
        list(output_directory.rglob("predictions.jsonl")) == [output_directory / "runs/none/seed0/predictions.jsonl"]
        and len(train_calls) == 3
    )


def test_interruption_during_captioning_does_not_repeat_training(data, tmp_path, train_calls, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(trainings, "predict_test_split", None)
        yomind.ablate("patches", data, tmp_path, **SMALL_SETTINGS, rows=["8"], seeds=[0])
    yomind.ablate("patches", data, tmp_path, **SMALL_SETTINGS, rows=["8"], seeds=[0])
    model = json.loads((tmp_path / "runs/8/seed0/recipe.json").read_text())["model"]
    assert len(train_calls) == 1 and (model["num_patches"], model["patching"]) == (8, "even")


def test_row_name_is_escaped_in_csv_and_paths(data, scenes, tmp_path):
    file = shutil.copy(scenes / "captions.json", tmp_path / "=1+(2).json")
    yomind.ablate(
        "descriptions", data, tmp_path / "out", description_files=[file], rows=["=1+(2)"], seeds=[0], **SMALL_SETTINGS
    )
    assert (tmp_path / "out/table.csv").read_text().splitlines()[1].startswith("'=1+(2),")
    assert trainings.sanitize_row_name("../A") != trainings.sanitize_row_name("../a")
    assert (tmp_path / trainings.sanitize_row_name("../A")).resolve().parent == tmp_path.resolve()


@pytest.mark.parametrize(
    ("table", "options", "rows"),
    [
        ("methods", {"rows": ["mindsa", "mindgpt"]}, {"mindsa": 160, "mindgpt": 160}),
        ("modalities", {"rows": ["image", "text"]}, {"image": 160, "text": 160}),
        ("regions", {"region_sets": ["colour,shape"]}, {"colour+shape-masked": 80, "colour+shape-unmasked": 80}),
    ],
)
def test_other_tables_have_expected_rows_and_voxel_counts(data, tmp_path, table, options, rows):
    result = yomind.ablate(table, data, tmp_path, seeds=[0], **SMALL_SETTINGS, **options)
    assert {name: row["voxels"] for name, row in result["rows"].items()} == rows


def test_rows_match_the_paper(data, tmp_path):
    def build_table(table, data, preset="paper", **choices):
        return build_rows(table, PreparedDataset(data), preset, {}, **choices)

    for name, arguments in list(build_table("methods", data).items())[1:]:
        actual, expected = resolve_settings(arguments.pop("preset"), arguments), resolve_settings(name, {})
        assert (actual.model, actual.recipe) == (expected.model, expected.recipe)
    assert [(name, row.get("patching")) for name, row in build_table("patches", data).items()] == [
        ("8", None),
        ("4", "even"),
        ("16", "even"),
    ]
    assert [len(row["regions"]) for row in build_table("regions", data).values()] == [4, 4, 3, 3, 2, 2]
    nsd = build_table("regions", PREPARED["nsd"](tmp_path))
    assert [len(row["regions"]) for row in nsd.values()] == [6, 6, 4, 4, 2, 2]
    assert nsd["ventral-unmasked"] == {"preset": "paper", "regions": ["midventral", "ventral"], "alignment": "uniform"}
    assert list(build_table("alignment", data)) == ["transport", "uniform", "global", "top_k", "none"]
    assert build_table("alignment", data, "default", paper_steps=9)["paper"] == {"preset": "paper", "max_steps": 9}


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("alignment", {"alignment": "none"}, "sets alignment itself"),
        ("alignment", {"rows": ["flat"]}, "its rows are transport"),
        ("alignment", {"seed": 3}, "Pass seeds"),
        ("alignment", {"max_step": 3}, "Did you mean"),
        ("methods", {"patch_counts": [2]}, "belongs to the patches table"),
        ("patches", {"patch_counts": [4, 999]}, "cannot fill 999"),
        ("regions", {"region_sets": [["colour"], ["V9"]]}, "no region 'V9'"),
        ("descriptions", {}, "needs description_files"),
        ("methods", {}, "never replaced"),
    ],
)
def test_invalid_options_are_refused_before_training(data, tmp_path, train_calls, table, options, message):
    (tmp_path / "table.md").write_text("mine")
    with pytest.raises((ValueError, OSError), match=message):
        yomind.ablate(table, data, tmp_path, **SMALL_SETTINGS, **options)
    assert not train_calls and (tmp_path / "table.md").read_text() == "mine"


@pytest.mark.parametrize(
    ("epochs", "losses", "converged"),
    [(40, [3, 2, 1.99], True), (20, [3, 2, 2.4], True), (40, [3, 2, 1.9], False), (19, [3, 2, 2], False)],
)
def test_convergence_needs_half_the_schedule_and_a_loss_plateau(finished_ablation, tmp_path, epochs, losses, converged):
    record = json.loads((finished_ablation[0] / "runs/none/seed0/recipe.json").read_text())
    record |= {"preset": "paper", "steps": epochs * 10, "batch": 100}
    record["data"]["trials"] = {"a": 400, "b": 600}
    (tmp_path / "recipe.json").write_text(json.dumps(record))
    (tmp_path / "training_log.jsonl").write_text("".join(f'{{"eval_loss": {loss}}}\n' for loss in losses))
    assert trainings.assess_convergence(tmp_path) == (epochs / 40, converged)


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_block_design_is_resampled_by_block_and_a_leak_is_reported(is_interleaved, tmp_path):
    index, rng = np.arange(400), np.random.default_rng(0)
    words = np.array(["dog", "cat", "horse", "bird", "sheep", "cow", "zebra", "bear"])
    is_test = index % 5 == 2 if is_interleaved else index >= 320
    trials = {
        "stimulus": [f"image{trial}" for trial in index],
        "caption": [f"a {word}" for word in np.concatenate([rng.permutation(words) for _ in range(5)]).repeat(10)],
        "run": index // 80,
        "split": np.where(is_test, "test", np.where(index < 20, "validation", "train")),
    }
    (tmp_path / "scans/s").mkdir(parents=True)
    np.save(tmp_path / "scans/s/betas.npy", rng.standard_normal((400, 20)))
    pd.DataFrame(trials).to_csv(tmp_path / "scans/s/trials.csv", index=False)
    data = PreparedDataset(yomind.prepare("table", tmp_path / "scans", tmp_path / "data"))
    units, not_evidence = assess_split(data, ["s"], dict.fromkeys(data.trials("s", "test").stimulus, ("a dog",)), {})
    assert bool(not_evidence) == is_interleaved
    assert is_interleaved or len(set(units.values())) <= 16


def test_tables_distinguish_the_two_transport_algorithms(data, tmp_path):
    labels = set()
    for input_layer, feature_width in (("learned", 32), ("ridge", 28)):
        options = {
            "rows": ["transport"],
            "seeds": [0],
            "input_layer": input_layer,
            "consensus": False,
            "feature_width": feature_width,
            **SMALL_SETTINGS,
        }
        label = yomind.ablate("alignment", data, tmp_path / input_layer, **options)["rows"]["transport"]["alignment"]
        assert f"| {label} |" in (tmp_path / input_layer / "table.md").read_text("utf-8")
        assert pd.read_csv(tmp_path / input_layer / "table.csv").alignment.tolist() == [label]
        labels.add(label)
    assert labels == {"transport (learned plan)", "transport (ridge plan)"}
