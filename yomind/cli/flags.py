"""The spelling and the accepted values of an option's flag."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from cyclopts import Parameter, Token, convert

from yomind.cli.definitions import Option

type TypeExpression = Any  # such as `list[int]` or `bool | str`, which are not instances of `type`

FLAG_NAMES = {"output_directory": "out", "import_file": "import"}


def build_parameter(
    option: Option, settings: Parameter, is_positional: bool = False, boolean_values: bool = False
) -> inspect.Parameter:
    """Return the parameter from which cyclopts makes the flag of `option`. `settings` takes precedence.

    A boolean has the flag `--no_NAME` if its default is true. With `boolean_values`, it accepts `--NAME false`.
    """
    name = FLAG_NAMES.get(option.name, option.name)
    value_type, parsing = _select_type(option.types)
    if value_type is bool and boolean_values:
        value_type = bool | Literal["true", "false"]  # in a union with bool, cyclopts makes the value optional
        parsing = Parameter(show_choices=False)
    elif value_type is bool and option.default is True:
        parsing = Parameter(negative=f"--no_{name}", show_default="on")
    has_visible_default = not isinstance(option.default, bool) and option.default not in (None, "", ())
    common = Parameter(
        name=name.upper() if is_positional else f"--{name}",
        help=option.help and " ".join(option.help.split()),
        show_default=has_visible_default and _format_default(option.default),
        negative=(),
        allow_repeating=True,
        json_list=False,
    )
    return inspect.Parameter(
        option.name,
        inspect.Parameter.POSITIONAL_ONLY if is_positional else inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if option.required or settings.required else _create_placeholder(value_type),
        annotation=Annotated[value_type, common, parsing, settings],
    )


def _create_placeholder(value_type: TypeExpression) -> object:
    """Return some value of `value_type`. cyclopts validates a default, although only given flags are passed on."""
    if get_origin(value_type) is Literal:
        return get_args(value_type)[0]
    if bool in get_args(value_type):
        return False
    return [] if get_origin(value_type) else value_type()


def _select_type(types: Sequence[type]) -> tuple[TypeExpression, Parameter]:
    """Return the type that the command line passes for a union of `types`, and how to parse it."""
    if bool in types:
        is_flag = str not in types and Path not in types
        return (bool, Parameter()) if is_flag else (bool | str, Parameter(metavar="[VALUE]"))
    if Path in types:
        return str, Parameter(metavar="PATH")
    for member in types:
        if get_origin(member) is Mapping:
            return Iterable[str], Parameter(converter=_convert_mapping, metavar="NAME=VALUE[,VALUE]")
        if get_origin(member) in (Sequence, list, tuple):
            item_type = get_args(member)[0]
            if get_origin(item_type) is Sequence:
                return list, Parameter(converter=_convert_nested_list, consume_multiple=1, metavar="A,B")
            item_type = item_type if item_type in (int, float) or get_origin(item_type) is Literal else str
            return list[item_type], Parameter(converter=_convert_list, consume_multiple=1)  # type: ignore[valid-type]
    if int in types and float not in types:
        return int, Parameter(converter=_convert_integer)
    scalars = [member for member in types if member in (float, str) or get_origin(member) is Literal]
    return scalars[0] if scalars else str, Parameter()


def _format_default(default: object) -> str:
    return " ".join(map(str, default)) if isinstance(default, list | tuple) else str(default)


def _convert_integer(value_type: type, tokens: Sequence[Token]) -> int:
    """Reject a fraction, which cyclopts would round."""
    try:
        return int(tokens[-1].value)
    except ValueError:
        raise ValueError(f"{tokens[-1].keyword} must be an integer, not {tokens[-1].value!r}.") from None


def _convert_list(value_type: type, tokens: Sequence[Token]) -> list:
    """Keep the values of the flag's last occurrence, as for any other flag."""
    start = max(index for index, token in enumerate(tokens) if token.index == 0)
    if value_type == list[int]:
        return [_convert_integer(int, [token]) for token in tokens[start:]]
    return convert(value_type, tokens[start:])


def _convert_nested_list(value_type: type, tokens: Sequence[Token]) -> list[list[str]]:
    return [text.split(",") for text in _convert_list(list[str], tokens)]


def _convert_mapping(value_type: type, tokens: Sequence[Token]) -> dict[str, list[str]]:
    mapping: dict[str, list[str]] = {}
    for token in tokens:
        name, _, values = token.value.partition("=")
        if not (name and values):
            raise ValueError(f"{token.keyword} must be NAME=VALUE or NAME=VALUE,VALUE, not {token.value!r}.")
        mapping.setdefault(name, []).extend(value.strip() for value in values.split(","))
    return mapping
