"""Holding values from JSON to their dataclass's annotations, on a board that has no pydantic."""

from collections.abc import Sequence
from dataclasses import is_dataclass
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints


def is_a(value: Any, kind: Any) -> bool:
    origin, arguments = get_origin(kind), get_args(kind)
    if is_dataclass(kind):
        return all(is_a(getattr(value, name), each) for name, each in get_type_hints(kind).items())
    if origin in (Union, UnionType):
        return type(None) in arguments if value is None else any(is_a(value, e) for e in arguments)
    if origin is Literal:
        return value in arguments
    if origin is dict:
        return isinstance(value, dict) and all(is_a(each, arguments[1]) for each in value.values())
    if origin in (list, tuple, Sequence):
        return isinstance(value, list | tuple) and all(is_a(each, arguments[0]) for each in value)
    return kind is Any or isinstance(value, int | float if kind is float else kind)
