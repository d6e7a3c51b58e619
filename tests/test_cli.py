"""The command line passes the expected arguments to the public functions, and its help is complete and light."""

import dataclasses
import importlib
import inspect
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import yomind
from dataset_scripts.prepare import SOURCES
from yomind import cli
from yomind.cli.definitions import read_module

# Each line's arguments were recorded from hand-written argparse parsers. Those equal to their default are omitted.
RECORDED_CALLS = [
    json.loads(line) for line in (Path(__file__).parent / "fixtures/command_lines.jsonl").read_text().splitlines()
]
COMMAND_NAMES = [name for name in cli.COMMANDS if name != "prepare"] + [f"prepare {source}" for source in SOURCES]


class FunctionCalled(Exception):
    """Raised by a stub, with the function's name and keyword arguments."""


def capture_call(tokens):
    """Run the command line with a stub for each public function, and return the call's name and arguments."""

    def create_stub(name):
        signature = inspect.signature(getattr(yomind, name))

        def raise_call(**arguments):
            signature.bind(**arguments)
            raise FunctionCalled(name, arguments)

        return raise_call

    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(FunctionCalled) as call:
        for name in yomind.__all__:
            monkeypatch.setitem(vars(yomind), name, create_stub(name))
        cli.main(tokens)
    return call.value.args


@pytest.mark.parametrize("recorded", RECORDED_CALLS, ids=lambda recorded: recorded["line"])
def test_command_line_passes_recorded_arguments(recorded):
    name, arguments = capture_call(shlex.split(recorded["line"]))
    assert name == recorded["function"]
    assert json.dumps(arguments, sort_keys=True) == json.dumps(recorded["arguments"], sort_keys=True)  # 1 is not 1.0


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("evaluate", "evaluate"),
        ("prepare other path --out d", "other"),
        ("score p", "REFERENCES"),
        ("eval --model m --data d", "--out"),
        ("explain --model m --data d", "--out"),
        ("eval --model m --data d --out o --fast", "--fast"),
        ("eval --model m --data d --out o --subjects", "--subjects"),
        ("eval --model m --data d --out o --seed 1.5", "1.5"),
        ("explain --model m --data d --out o --show 1 --stimuli a", "--show"),
        ("prepare table path --out d --where a", "NAME=VALUE"),
        ("prepare table path --out d --run_order size", "size"),
        ("prepare nsd path --out d --space mni", "mni"),
        ("explain --model m --data d --out o --modalities text sound", "sound"),
        ("prepare takagi path --out d --sessions 2", "--sessions"),
        ("train --data d --output_dir o --remove_drift maybe", "maybe"),
        ("ablate methods --data d --out o --seeds 1 x", "--seeds"),
        ("ablate methods --data d --out o --seeds 0.5", "0.5"),
    ],
)
def test_usage_error_gives_one_line_and_status_2(line, expected_message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        capture_call(line.split())
    message = capsys.readouterr().err
    assert exit_info.value.code == 2 and expected_message in message and message.count("\n") == 1


@pytest.mark.parametrize(("tokens", "expected_name"), [([], "reconstruct"), (["prepare"], "mindeye2")])
def test_missing_subcommand_lists_the_choices_with_status_2(tokens, expected_name, capsys):
    with pytest.raises(SystemExit) as exit_info:
        cli.main(tokens)
    assert exit_info.value.code == 2 and expected_name in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--steps", "--vocab_size", "--max_step"])
def test_unknown_training_flag_is_rejected(flag):
    with pytest.raises(SystemExit, match=f"Unknown setting '{flag}'"):
        capture_call(["ablate", "methods", "--data", "d", "--out", "o", flag, "1"])


def list_arguments(command_name):
    tokens = command_name.split()
    _, apps, _ = cli.build_app(tokens[0]).parse_commands(tokens)
    return [argument for argument in apps[-1].assemble_argument_collection() if argument.show]


@pytest.mark.parametrize("command_name", COMMAND_NAMES)
def test_every_flag_has_help(command_name):
    arguments = list_arguments(command_name)
    assert arguments and [argument.name for argument in arguments if not argument.parameter.help] == []


def test_help_imports_no_large_library():
    program = (
        "import sys; from yomind.cli import main\n"
        "for name in sys.argv[1:]: main([*name.split(), '--help'])\n"
        "assert not {'torch', 'transformers', 'pandas', 'numpy', 'datasets'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", program, "", "prepare", *COMMAND_NAMES]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert result.returncode == 0, result.stderr
    assert all(flag in result.stdout for flag in ("--no_controls", "--encoder_width", "--accept_terms"))


@pytest.mark.parametrize(
    ("module_name", "name"),
    [(module_name, name) for name, module_name in yomind.FUNCTION_MODULES.items()]
    + [(f"dataset_scripts.sources.{source}", "read") for source in SOURCES],
)
def test_options_read_from_source_match_the_imported_function(module_name, name):
    parameters = inspect.signature(getattr(importlib.import_module(module_name), name)).parameters.values()
    expected = {
        parameter.name: parameter.default for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD
    }
    options = list(read_module(module_name).read_options(name))
    assert [option.name for option in options] == list(expected)
    for option in options:
        assert option.required == (expected[option.name] is inspect.Parameter.empty)
        if isinstance(expected[option.name], int | float):
            assert option.default in (expected[option.name], None) and type(expected[option.name]) in option.types


def test_every_preset_value_is_a_flag_of_its_type():
    from hub_configs import list_preset_names, load_preset

    for preset in map(load_preset, list_preset_names()):
        expected = {
            key: value for key, value in (preset["model"] | preset["recipe"]).items() if value not in (None, [])
        }
        tokens = ["train", "--data", "d", "--output_dir", "o"]
        for key, value in expected.items():
            tokens += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
        assert capture_call(tokens)[1] == {"data": "d", "output_dir": "o"} | expected


def test_no_training_argument_is_shadowed_by_another_flag():
    from transformers import TrainingArguments

    flags = {argument.name for name in ("train", "adapt", "ablate") for argument in list_arguments(name)}
    training_flags = {f"--{field.name}" for field in dataclasses.fields(TrainingArguments)}
    assert flags & training_flags == {"--output_dir", "--push_to_hub"}


def test_output_directory_parameter_has_the_flag_out(monkeypatch):
    command = cli.Command("save_example", "Save an example.")
    monkeypatch.setitem(cli.COMMANDS, "example", command)
    monkeypatch.setitem(yomind.FUNCTION_MODULES, "save_example", "tests.test_cli")
    with pytest.raises(FunctionCalled, match="results"):
        cli.main(["example", "--out", "results"])


def save_example(output_directory: Path):
    raise FunctionCalled(output_directory)
