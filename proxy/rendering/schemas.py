"""What a tool's JSON Schema says of an argument's type. Only local references are followed."""

from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

_TYPE_NAMES = {
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}


def allows(parameters: dict[str, Any], key: str, value: object) -> bool:
    """Whether the schema asks for a value of this one's type as the argument `key`."""
    schemas = []
    for each in _alternatives([parameters], parameters):
        named = each.get("properties")
        known = isinstance(named, dict) and key in named
        schemas.append(each["properties"][key] if known else each.get("additionalProperties"))
    return any(_asks_for(each, value) for each in _alternatives(schemas, parameters))


def _asks_for(schema: dict[str, Any], value: object) -> bool:
    whole = isinstance(value, float) and value.is_integer()
    names = _TYPE_NAMES.get(int if whole else type(value), ())
    if value is None and schema.get("nullable") is True:
        return True
    match schema:
        case {"type": str(name)}:
            return name in names
        case {"type": list(allowed)}:
            return any(name in allowed for name in names)
        case {"enum": list(values)}:
            return value in values
        case {"const": only}:
            return bool(value == only)
        case {"items": _} | {"prefixItems": _}:
            return isinstance(value, list)
        case {"properties": _}:
            return isinstance(value, dict)
    return False


def _alternatives(schemas: Iterable[object], root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields these schemas and all that they refer to or combine, once each despite cycles."""
    waiting, seen = list(schemas), set()
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            for combined in map(schema.get, ("anyOf", "oneOf", "allOf")):
                waiting += combined if isinstance(combined, list) else []
            if isinstance(reference := schema.get("$ref"), str):
                waiting.append(_referred_to(reference, root))


def _referred_to(reference: str, root: Any) -> object:
    start, *steps = unquote(reference).split("/")
    try:
        for step in steps:
            root = root[
                int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")
            ]
    except (LookupError, TypeError, ValueError):
        start = ""
    # A reference that cannot be resolved usually stands for an object or an array.
    return root if start == "#" else {"type": ["object", "array"]}
