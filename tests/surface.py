"""Everything that a user's program can depend on, one line for each.

At a release, run `python -m tests.surface` to add the new lines to `released.txt`. No line ever leaves it.
"""

import dataclasses
import inspect
from pathlib import Path

import typer

import runner
from app.api import create_app
from app.cli import cli
from app.settings import Settings

RELEASED = Path(__file__).with_name("released.txt")
_PROTOCOLS = ("__enter__", "__iter__", "__next__", "__aiter__", "__anext__")


def surface():
    app = create_app(Settings())
    return {*_library(), *_commands(), *_variables(), *_routes(app), *_metrics(app)}


def _library():
    for name in runner.__all__:
        value = getattr(runner, name)
        yield f"name {name}"
        if inspect.isfunction(value):
            yield from _arguments(name, value)
        elif inspect.isclass(value):
            yield from _members(name, value)


def _members(name, kind):
    is_data = dataclasses.is_dataclass(kind)
    fields = [field.name for field in dataclasses.fields(kind)] if is_data else []
    for member in {*fields, *dir(kind)}:
        if member in _PROTOCOLS or not (member.startswith("_") or hasattr(Exception, member)):
            yield f"name {name}.{member}"
            if inspect.isroutine(method := getattr(kind, member, None)):
                yield from _arguments(f"{name}.{member}", method)
    if issubclass(kind, Exception):
        yield from (f"base {name} {base.__name__}" for base in kind.__mro__[1:-3])
    # The others come from a pipeline, and their constructors are its business.
    is_made_by_callers = name == "LLMPipeline" or issubclass(kind, Exception) or is_data
    if is_made_by_callers and name not in ("Request", "PoolingRequest") and inspect.isfunction(kind.__init__):
        yield from _arguments(name, kind.__init__)


def _arguments(owner, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, parameter in enumerate(parameters):
        yield f"argument {owner}({parameter.name})"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"argument {owner}({parameter.name}) at {position}"
        if parameter.default is not parameter.empty:
            yield f"argument {owner}({parameter.name}) is optional"


def _commands():
    group = typer.main.get_command(cli)
    for name, command in {"llm-runner": group, **group.commands}.items():
        yield f"command {name}"
        for parameter in command.params:
            yield from (f"flag {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
            variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or ()
            yield from (f"variable {variable} of {name}" for variable in variables)


def _variables():
    return (f"variable {name.upper()}" for name in Settings.model_fields)


def _routes(app):
    document = app.openapi()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield f"route {route} as {operation['operationId']}"
            yield from (f"parameter {route} {each['name']}" for each in operation.get("parameters", ()))
            for kind, part in (
                ("takes", operation.get("requestBody")),
                ("gives", operation["responses"]["200"]),
            ):
                yield from (f"field {route} {kind} {name}" for name in _fields(part, document, ()))


def _fields(node, document, seen):
    """The dotted names of the properties under any part of an OpenAPI document."""
    if isinstance(node, list):
        for child in node:
            yield from _fields(child, document, seen)
    elif isinstance(node, dict):
        if (reference := node.get("$ref")) and reference not in seen:
            schema = document["components"]["schemas"][reference.rpartition("/")[2]]
            yield from _fields(schema, document, (*seen, reference))
        for name, child in node.get("properties", {}).items():
            yield name
            yield from (f"{name}.{inner}" for inner in _fields(child, document, seen))
        others = [child for key, child in node.items() if key not in ("properties", "example", "examples")]
        yield from _fields(others, document, seen)


def _metrics(app):
    metrics = app.state.worker.metrics
    metrics.requests.labels("/llm", "ok")
    for family in metrics.registry.collect():
        if family.name.startswith("llm_runner_"):
            yield f"metric {family.name} {family.type}"
            labels = {label for sample in family.samples for label in sample.labels}
            yield from (f"label {family.name} {label}" for label in labels)


if __name__ == "__main__":
    earlier = RELEASED.read_text().splitlines() if RELEASED.exists() else []
    RELEASED.write_text("".join(f"{line}\n" for line in sorted({*earlier, *surface()})))
