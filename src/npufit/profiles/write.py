"""A profile as TOML, with one limit a line."""

from collections.abc import Mapping, Sequence
from typing import Any

import tomlkit
from tomlkit.items import Array, InlineTable

from npufit.profiles.schema import Limit


def profile_text(
    header: Mapping[str, Any], operators: Mapping[str, str], limits: Mapping[str, Sequence[Limit]]
) -> str:
    tables = {
        "operators": dict(sorted(operators.items())),
        "limits": {name: _rows(limits[name]) for name in sorted(limits) if limits[name]},
    }
    return "# Written by `npufit probe`.\n" + tomlkit.dumps({**header, **tables})


def _rows(limits: Sequence[Limit]) -> Array:
    rows = tomlkit.array().multiline(True)
    rows.extend(_inline(limit.model_dump(exclude_defaults=True)) for limit in limits)
    return rows


def _inline(table: Mapping[str, Any]) -> InlineTable:
    inline = tomlkit.inline_table()
    for key, value in table.items():
        inline[key] = _inline(value) if isinstance(value, Mapping) else value
    return inline
