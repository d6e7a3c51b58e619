"""Signatures and docstrings, read from source. An import would make `--help` wait seconds for pandas or torch."""

import ast
import functools
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace, UnionType
from typing import Any, Union, get_args, get_origin

import docstring_parser

PROJECT_PACKAGES = ("yomind", "dataset_scripts", "modeling_yomind", "hub_configs")


@dataclass
class Option:
    """A parameter of a function, or a field of a class. `types` holds the members of its annotation's union."""

    name: str
    types: list[type]
    help: str | None
    default: object = None
    required: bool = False


class ModuleSource(dict[str, Any]):
    """The global names of a module, each evaluated from its statement on first use."""

    def __init__(self, module_name: str) -> None:
        package, *submodules = module_name.split(".")
        spec = importlib.util.find_spec(package)  # for a dotted name, this would import the parent packages
        assert spec is not None and spec.origin is not None
        path = Path(spec.origin).parent.joinpath(*submodules)
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        self.package = package
        self.statements = ast.parse(path.read_bytes()).body

    def find_statement(self, name: str) -> tuple["ModuleSource", ast.stmt]:
        """Return the statement that binds `name`, and its module. Imports from the project are followed."""
        statement = next((statement for statement in self.statements if name in _list_targets(statement)), None)
        if statement is None:
            raise KeyError(name)
        if isinstance(statement, ast.ImportFrom):
            module_name = importlib.util.resolve_name("." * statement.level + (statement.module or ""), self.package)
            if module_name.partition(".")[0] in PROJECT_PACKAGES:
                return read_module(module_name).find_statement(name)
        return self, statement

    def __missing__(self, name: str) -> Any:
        source, statement = self.find_statement(name)
        if isinstance(statement, ast.ClassDef):
            return SimpleNamespace(**{option.name: option.default for option in self.read_options(name)})
        if isinstance(statement, ast.TypeAlias):
            return source.evaluate(statement.value)
        if isinstance(statement, ast.ImportFrom) and str(statement.module).split(".")[0] not in sys.stdlib_module_names:
            raise KeyError(name)
        exec(ast.unparse(statement), {}, source)
        return source[name]

    def evaluate(self, expression: ast.expr | None) -> Any:
        """Return the value of `expression`, or None if it needs more than constants and the standard library."""
        try:
            return expression and eval(ast.unparse(expression), {}, self)
        except (NameError, TypeError, AttributeError):
            return None

    def read_docstring(self, name: str) -> docstring_parser.Docstring:
        _, statement = self.find_statement(name)
        assert isinstance(statement, ast.FunctionDef | ast.ClassDef)
        return docstring_parser.parse(ast.get_docstring(statement) or "", docstring_parser.Style.GOOGLE)

    def read_options(self, name: str) -> Iterator[Option]:
        """Yield the parameters of the function `name`, or the fields of the class `name`."""
        source, statement = self.find_statement(name)
        descriptions = {entry.arg_name: entry.description for entry in self.read_docstring(name).params}
        for key, annotation, default in _list_declarations(statement):
            types = source._evaluate_union(annotation)
            yield Option(key, types, descriptions.get(key), source.evaluate(default), required=default is None)

    def _evaluate_union(self, annotation: ast.expr | None) -> list[type]:
        """Evaluate the members separately, so that a third-party type omits only itself."""
        match annotation:
            case ast.Constant(str(text)):
                return self._evaluate_union(ast.parse(text, mode="eval").body)
            case ast.BinOp(left, _, right):
                return self._evaluate_union(left) + self._evaluate_union(right)
            case ast.Subscript(ast.Name("Annotated"), ast.Tuple([first, *_])):
                return self._evaluate_union(first)
        value = self.evaluate(annotation)
        return list(get_args(value)) if get_origin(value) in (Union, UnionType) else [value]


read_module = functools.cache(ModuleSource)


def _list_targets(statement: ast.stmt) -> list[str]:
    """Return the names that a module-level `statement` binds."""
    match statement:
        case ast.ImportFrom(names=aliases):
            return [alias.name for alias in aliases]
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.TypeAlias(ast.Name(name)):
            return [name]
        case ast.Assign([target]) | ast.AnnAssign(target):
            return [node.id for node in ast.walk(target) if isinstance(node, ast.Name)]
    return []


def _list_declarations(statement: ast.stmt) -> list[tuple[str, ast.expr | None, ast.expr | None]]:
    """Return the name, annotation and default of each named parameter of a function, or of each field of a class."""
    if isinstance(statement, ast.FunctionDef):
        arguments = statement.args
        padding = [None] * (len(arguments.args) - len(arguments.defaults))
        defaults = [*padding, *arguments.defaults, *arguments.kw_defaults]
        parameters = zip([*arguments.args, *arguments.kwonlyargs], defaults)
        return [(parameter.arg, parameter.annotation, default) for parameter, default in parameters]
    fields = [node for node in ast.iter_child_nodes(statement) if isinstance(node, ast.AnnAssign)]
    return [(ast.unparse(field.target), field.annotation, field.value) for field in fields]
