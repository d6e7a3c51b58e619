import pytest

import yomind
from yomind.demo.run import format_scores


def test_demo_beats_shuffled_control_and_prints_simulation_notice(tmp_path, capsys):
    metrics = yomind.run_demo(tmp_path, preset="tiny")
    systems = metrics["conditions"]["averaged"]["systems"]
    assert systems["model"]["mean"]["cider"]["low"] > systems["shuffled"]["mean"]["cider"]["high"]
    printed = capsys.readouterr().out
    assert metrics["simulated"] and "SIMULATED" in printed and "True caption" in printed
    assert format_scores(systems) in printed
    with pytest.raises(FileExistsError):
        yomind.run_demo(tmp_path, preset="tiny")


def test_demo_never_replaces_a_real_model(tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(FileExistsError, match="not from an earlier demo"):
        yomind.run_demo(tmp_path, preset="tiny", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("model_cider", [500, 700])
def test_summary_has_strongest_control_and_copy_percentage(model_cider):
    values = {"model": model_cider, "shuffled": 101, "ridge_nearest": 666, "ridge_consensus": 600}
    systems = {name: {"mean": {"cider": {"value": value, "p_value": value / 1000}}} for name, value in values.items()}
    systems["model"]["copied"] = 83.3
    text = format_scores(systems)
    assert f"{model_cider}. Strongest control (Ridge, nearest caption): 666, p = 0.67" in text
    assert "shuffled brains: 101" in text and "83% of the model's captions are copies" in text
