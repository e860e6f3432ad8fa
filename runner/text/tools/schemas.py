"""What a tool's JSON schema says about the types of its arguments."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

# The JSON types of each argument, by its key. A value inside one is listed by its path: `edits>*>line`.
ArgumentTypes: TypeAlias = Mapping[str, Sequence[str]]

_STEP = ">"  # joins a path's keys; a key that is read from markup cannot hold it
_ANY_KEY = "*"  # a list's items, and an object's unlisted properties

# References can form loops and lattices, so every walk is bounded.
_MAX_HOPS = 8  # references followed in a row, and steps in each one's pointer
_MAX_BRANCHES = 32  # subschemas looked at for one value
_MAX_ENUM = 8  # values of an enum that are looked at for its types
_MAX_PATHS = 256  # values inside one tool's arguments
_LONGEST_TYPE = len("boolean")

_NULL = {"type": "null"}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def resolved(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """`schema`, or what it refers to inside `root`."""
    for _ in range(_MAX_HOPS):
        is_reference = isinstance(schema, Mapping) and str(schema.get("$ref")).startswith("#")
        if not is_reference:
            break
        pointer = schema["$ref"].split("/", _MAX_HOPS)[1:]
        schema = root
        for step in pointer:
            schema = schema.get(step) if isinstance(schema, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}


def properties_of(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    properties = resolved(parameters, parameters).get("properties")
    return properties if isinstance(properties, Mapping) else {}


def required_of(schema: Mapping[str, Any]) -> set[str]:
    required = schema.get("required")
    return set(map(str, required)) if isinstance(required, list) else set()


def without_null(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """`schema`, resolved. If it is a choice between null and one other schema, that one."""
    part = resolved(schema, root)
    branches = part.get("anyOf")
    if not (isinstance(branches, list) and len(branches) == 2 and _NULL in branches):
        return part
    return resolved(branches[1] if branches[0] == _NULL else branches[0], root)


def types_of(schema: Any, root: Mapping[str, Any]) -> list[str]:
    """The JSON types that `schema` allows; none if it does not say."""
    types: set[str] = set()
    for branch in _branches(schema, root):
        names = _first_items(branch.get("type")) or [branch.get("type")]
        types.update(name for name in names if isinstance(name, str) and len(name) <= _LONGEST_TYPE)
        values = [branch["const"]] if "const" in branch else _first_items(branch.get("enum"))
        types.update(map(type_of, values[:_MAX_ENUM]))
        if branch.get("nullable"):
            types.add("null")
    return sorted(types)


def argument_types(parameters: Mapping[str, Any], *, nested: bool) -> ArgumentTypes:
    """With `nested`, also the types of the values inside objects and lists, the shallowest first."""
    properties = properties_of(parameters)
    types = {key: types_of(schema, parameters) for key, schema in properties.items()}
    if not nested:
        return types
    waiting = deque(properties.items())
    room = _MAX_PATHS
    while waiting:
        path, schema = waiting.popleft()
        for key, child in _children(schema, parameters):
            if not room:
                return types
            room -= 1
            child_path = f"{path}{_STEP}{key}"
            types[child_path] = sorted({*types.get(child_path, ()), *types_of(child, parameters)})
            waiting.append((child_path, child))
    return types


def top_keys(types: ArgumentTypes) -> set[str]:
    return {path for path in types if _STEP not in path}


def path_inside(types: ArgumentTypes, path: str, key: str) -> str:
    """Where `types` lists the value under `key`, in the object or list at `path`."""
    listed = path + _STEP + key
    return listed if listed in types else path + _STEP + _ANY_KEY


def _branches(schema: Any, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """`schema`, and the subschemas that it combines."""
    waiting = [schema]
    for _ in range(_MAX_BRANCHES):
        if not waiting:
            return
        branch = resolved(waiting.pop(), root)
        yield branch
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += _first_items(branch.get(keyword))


def _children(schema: Any, root: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for branch in _branches(schema, root):
        yield from properties_of(branch).items()
        for keyword in ("items", "additionalProperties"):
            if isinstance(branch.get(keyword), Mapping):
                yield _ANY_KEY, branch[keyword]


def _first_items(value: Any) -> list[Any]:
    return value[:_MAX_BRANCHES] if isinstance(value, list) else []
