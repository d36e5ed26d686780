"""Profiles as TOML with one limit a line, which no TOML library lays out."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from npufit.profiles.schema import Limit


def profile_text(
    header: Mapping[str, Any], operators: Mapping[str, str], limits: Mapping[str, Sequence[Limit]]
) -> str:
    lines = ["# Written by `npufit probe`.", *_pairs(header), "", "[operators]"]
    lines += [*_pairs(dict(sorted(operators.items()))), "", "[limits]"]
    for operator in sorted(each for each in limits if limits[each]):
        rows = [_value(limit.model_dump(exclude_defaults=True)) for limit in limits[operator]]
        lines += [f"{_key(operator)} = [", *(f"    {row}," for row in rows), "]"]
    return "\n".join(lines) + "\n"


def _pairs(table: Mapping[str, Any]) -> list[str]:
    return [f"{_key(key)} = {_value(value)}" for key, value in table.items()]


def _key(key: str) -> str:
    return key if key.isidentifier() and key.isascii() else _value(key)


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(_pairs(value)) + " }"
    return json.dumps(value, ensure_ascii=False)
