"""Finding and reading profiles."""

import os
import sys
from pathlib import Path

from pydantic import ValidationError

from npufit.errors import NpufitError, choices
from npufit.files import StrPath
from npufit.profiles.schema import FORMAT_VERSION, Profile

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_SHIPPED = Path(__file__).parent / "data"


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def load_profile(target: StrPath) -> Profile:
    """`target` is a shipped name in any letter case, or the path of a profile."""
    name = os.fspath(target).lower()
    if name in shipped_names():
        return _read(_SHIPPED / f"{name}.toml")
    if name.endswith(".toml"):
        return _read(Path(target))
    raise NpufitError(f"there is no target {os.fspath(target)!r}. {choices(name, shipped_names())}")


def _read(path: Path) -> Profile:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise NpufitError(f"cannot read the profile {path}: {error}. Give UTF-8 TOML.") from error
    version = content.get("format")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NpufitError(
            f"{path} has profile format {version}, and this npufit reads up to "
            f"{FORMAT_VERSION}. Upgrade npufit."
        )
    try:
        return Profile.model_validate(content)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
        raise NpufitError(f"correct these keys of {path}: " + "; ".join(faults)) from error
