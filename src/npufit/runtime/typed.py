"""Dataclasses from JSON, checked against their annotations, on a board that has no pydantic."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any, Dict, List, Tuple, Union, get_args, get_origin, get_type_hints

from npufit.compat import cache

# Python 3.8 cannot evaluate `tuple[int, ...]`. Nor `int | None`, so fields say `Optional[int]`.
_GENERICS = {"dict": Dict, "list": List, "tuple": Tuple, "Sequence": typing.Sequence}


@cache
def _fields_of(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, localns=_GENERICS)


class UnknownKeyError(ValueError):
    """A key that no field takes. Its argument is the key's path."""


def from_json(value: Any, kind: Any, path: str = "") -> Any:
    """`value` as a `kind`, or a ValueError with the path of what does not fit."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Union:
        if value is None and type(None) in arguments:
            return None
        plain = any(type(value) is argument for argument in arguments)
        return value if plain else from_json(value, arguments[0], path)
    if isinstance(kind, type) and is_dataclass(kind):
        if isinstance(value, dict):
            return _dataclass(value, kind, path)
    elif origin is dict:
        if isinstance(value, dict):
            return {k: from_json(item, arguments[1], f"{path}.{k}") for k, item in value.items()}
    elif origin in (list, tuple, Sequence):
        if isinstance(value, list):
            items = [from_json(item, arguments[0], f"{path}[{n}]") for n, item in enumerate(value)]
            return tuple(items) if origin is tuple else items
    elif kind is Any or isinstance(value, (int, float) if kind is float else kind):
        return value
    raise ValueError(f"{path} has the wrong type")


def _dataclass(content: dict[str, Any], kind: type, path: str) -> Any:
    fields, values = _fields_of(kind), {}
    for key, value in content.items():
        inner = f"{path}.{key}" if path else key
        if key not in fields:
            raise UnknownKeyError(inner)
        values[key] = from_json(value, fields[key], inner)
    return kind(**values)
