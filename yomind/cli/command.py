"""A subcommand: the options of a public function, and the call of that function."""

import argparse
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated

from cyclopts import App, Parameter

import yomind
from yomind.cli.definitions import Option, read_module
from yomind.cli.flags import build_parameter

# Their `**overrides` are preset values and TrainingArguments.
TRAINING_FUNCTIONS = ("train", "adapt", "ablate", "cross_validate_model")
TRAINING_EPILOGUE = "Every field of transformers' TrainingArguments is a flag too, such as --max_steps or --seed."
PUSH_TO_HUB = Option(
    "push_to_hub", [bool, str], "Upload the model to this repository, privately unless --hub_private_repo is false."
)


@dataclasses.dataclass
class Command:
    """How the command line exposes a public function.

    Attributes:
        function_name: The function's name in `yomind`.
        summary: The line in `yomind --help`.
        print_result: Prints the function's return value. Its other parameters are flags too.
        positional: The parameters that take no flag, in command-line order.
        defaults: Values for parameters that are required only in Python.
        parameters: Additional cyclopts settings, by parameter name.
    """

    function_name: str
    summary: str
    print_result: Callable[..., None] | None = None
    positional: Sequence[str] = ()
    defaults: Mapping[str, str] = dataclasses.field(default_factory=dict)
    parameters: Mapping[str, Parameter] = dataclasses.field(default_factory=dict)

    def register(self, app: App) -> None:
        """Add the flags and the call to `app`. `prepare` gets a subcommand per source, with the flags of its `read`."""
        module = read_module(yomind.FUNCTION_MODULES[self.function_name])
        options = list(module.read_options(self.function_name))
        if self.function_name != "prepare":
            self._register_call(app, options, {})
            return
        for index, source in enumerate(module["SOURCES"]):
            reader = read_module(f"dataset_scripts.sources.{source}")
            subcommand = app.command(App(source, help=reader.read_docstring("read").short_description, sort_key=index))
            path, *source_options = reader.read_options("read")  # each source describes its own `path`
            self._register_call(subcommand, [path, *options, *source_options], {"source": source})

    def _register_call(self, app: App, options: list[Option], fixed_arguments: dict[str, str]) -> None:
        function_names = {option.name for option in options}
        print_options = []
        if self.print_result:
            _, *print_options = read_module(self.print_result.__module__).read_options(self.print_result.__name__)
        print_names = {option.name for option in print_options}
        parameters = self._build_parameters([*options, *print_options], exclude=fixed_arguments)
        if self.function_name in TRAINING_FUNCTIONS:
            parameters = _build_training_parameters() | parameters
            app.help_epilogue = TRAINING_EPILOGUE
        signature = inspect.Signature(sorted(parameters.values(), key=lambda parameter: parameter.kind))

        def call_function(*args: str, **kwargs: str) -> None:
            arguments = {**self.defaults, **fixed_arguments, **signature.bind(*args, **kwargs).arguments}
            arguments |= _parse_training_arguments(arguments.pop("unparsed_tokens", ()), f"yomind {app.name[0]}")
            print_arguments = {name: value for name, value in arguments.items() if name in print_names}
            for name in print_names - function_names:
                arguments.pop(name, None)
            result = getattr(yomind, self.function_name)(**arguments)
            if self.print_result:
                self.print_result(result, **print_arguments)

        call_function.__signature__ = signature  # type: ignore[attr-defined]
        app.default(call_function)

    def _build_parameters(self, options: list[Option], exclude: Iterable[str]) -> dict[str, inspect.Parameter]:
        """Return a parameter per option name. The first option of a name counts."""
        parameters: dict[str, inspect.Parameter] = {}
        for option in options:
            if option.name in parameters or option.name in exclude:
                continue
            if option.name in self.defaults:
                option = dataclasses.replace(option, default=self.defaults[option.name], required=False)
            settings = self.parameters.get(option.name, Parameter())
            parameters[option.name] = build_parameter(option, settings, is_positional=option.name in self.positional)
        return parameters


def _build_training_parameters() -> dict[str, inspect.Parameter]:
    """Return a parameter per preset value, and one that collects the flags of TrainingArguments."""
    module = read_module("yomind.training.recipe")
    options = [option for option in module.read_options("YoMindConfig") if option.help]  # derived fields have none
    options = [PUSH_TO_HUB, *module.read_options("Recipe"), *options]
    settings = Parameter(
        group="Preset values (a boolean also takes true or false; see docs/training.md)", show_default=False
    )
    parameters = [build_parameter(option, settings, boolean_values=True) for option in options]
    annotation = Annotated[str, Parameter(show=False, allow_leading_hyphen=True)]
    parameters.append(inspect.Parameter("unparsed_tokens", inspect.Parameter.VAR_POSITIONAL, annotation=annotation))
    return {parameter.name: parameter for parameter in parameters}


def _parse_training_arguments(tokens: Sequence[str], program: str) -> dict[str, str]:
    """Return only the fields of TrainingArguments that `tokens` set, so that the preset keeps its other values."""
    if not tokens:
        return {}
    from transformers import HfArgumentParser, TrainingArguments

    names = [field.name for field in dataclasses.fields(TrainingArguments)]
    parser = HfArgumentParser(TrainingArguments, prog=program, usage=argparse.SUPPRESS, allow_abbrev=False)
    values, unknown_tokens = parser.parse_known_args(tokens, argparse.Namespace(**dict.fromkeys(names)))
    if unknown_tokens:
        raise ValueError(f"Unknown setting {unknown_tokens[0]!r}. `{program} --help` lists them.")
    return {name: getattr(values, name) for name in names if getattr(values, name) is not None}
