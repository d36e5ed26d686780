"""Finding profiles, and merging each with the ones that it inherits from."""

import difflib
import os
import re
import sys
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from npufit import progress
from npufit.backends.protocol import backend_names
from npufit.errors import NpufitError, choices
from npufit.files import StrPath, read_text
from npufit.precisions import PRECISIONS, W8A16
from npufit.profiles import boards
from npufit.profiles.schema import FORMAT_VERSION, Limit, Profile
from npufit.runtime.plugins import vendors

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# Those of the CPU and the GPU. An NPU's are its vendor's.
_HOST_PROFILES = Path(__file__).parent / "data"

# Tables of which an heir states only the keys that differ.
_BY_KEY = ("operators", "cost", "int8")


def shipped_folders() -> dict[str, Path]:
    """Each target's folder, with a file for each PRECISION-TOOLKIT. The first of a name counts."""
    folders: dict[str, Path] = {}
    for root in (_HOST_PROFILES, *(vendor.profiles for vendor in vendors().values())):
        for path in root.glob("*/*.toml"):
            folders.setdefault(path.parent.name.lower(), path.parent)
    return dict(sorted(folders.items()))


def shipped_names() -> list[str]:
    return list(shipped_folders())


def aliases() -> dict[str, boards.Alias]:
    """By their plain spellings."""
    found: dict[str, boards.Alias] = {}
    for path in (vendor.profiles / boards.FILE for vendor in vendors().values()):
        if path.exists():
            tables = {key: table for key, table in read_toml(path).items() if key != "format"}
            found |= boards.aliases_in(tables)
    return found


def shipped_name(given: str) -> tuple[str, boards.Alias | None]:
    """The target that this spelling stands for; and the board or chip, if it names one."""
    spelling, names = boards.plain_spelling(given), shipped_names()
    for name in (given.lower(), *names):
        if name in names and boards.plain_spelling(name) == spelling:
            return name, None
    if alias := (known := aliases()).get(spelling):
        return alias.target, alias
    # The guess is never taken: boards with nearly the same name can have different chips.
    nearest = difflib.get_close_matches(spelling, [*names, *known], n=1)
    if nearest and nearest[0] not in names:
        meant = " or ".join(map(str, boards.meant_by(spelling, known) or [known[nearest[0]]]))
        hint = f"Did you mean {meant}? If not, give your board's chip. "
        hint += choices(given, names, most=len(names), guess=False)
    else:
        hint = choices(given.lower(), names, most=len(names))
    raise NpufitError(f"there is no target {given!r}. {hint}")


def is_file(target: StrPath) -> bool:
    return os.fspath(target).lower().endswith(".toml")


def usable_profiles(precision: str | None = None) -> dict[str, Profile]:
    """By target, in `precision` where it has that. A plug-in's bad one does not stop the others."""
    found = {}
    for name in shipped_names():
        try:
            profile = load_profile(
                name, precision if precision in shipped_precisions(name) else None
            )
            if profile.backend not in (known := backend_names()):
                raise NpufitError(
                    f"there is no backend {profile.backend!r}. {choices(profile.backend, known)}"
                )
        except NpufitError as error:
            progress.announce(f"the target {name} is left out: {error}")
        else:
            found[name] = profile
    return found


def shipped_precisions(name: str) -> list[str]:
    return _precisions_in(shipped_folders()[name])


def _precisions_in(folder: Path) -> list[str]:
    return [name for name in PRECISIONS if any(folder.glob(f"{name}*.toml"))]


def locate(target: StrPath, precision: str | None, toolkit: str | None, folder: Path) -> Path:
    """`target` is a shipped name or a board's, in any spelling, or a path from `folder`."""
    if is_file(target):
        return folder / target
    (name, _), folders = shipped_name(os.fspath(target)), shipped_folders()
    if not (precisions := _precisions_in(folders[name])):
        raise NpufitError(f"{folders[name]} has no file named PRECISION-TOOLKIT.toml. Rename one.")
    precision = precision or precisions[0]
    if precision not in precisions:
        known = choices(precision, precisions, guess=False)
        raise NpufitError(f"{name} has no precision {precision!r}. {known}")
    files = list(folders[name].glob(f"{precision}*.toml"))
    return max(files, key=lambda path: (path.stem == f"{precision}-{toolkit}", _version(path)))


def _version(path: Path) -> list[int]:
    """A toolkit that goes by its year is older than those with a number."""
    return [int(number) for number in re.findall(r"\d+", path.stem) if len(number) < 4]


def load_profile(
    target: StrPath, precision: str | None = None, toolkit: str | None = None
) -> Profile:
    """Without a profile for `toolkit`, the newest one."""
    if precision == W8A16:
        if not (profile := load_profile(target, "int8", toolkit)).has_w8a16:
            raise NpufitError(
                f"npufit has no {W8A16} for {profile.name}. Give --precision int8, which keeps the "
                "sensitive layers in a higher precision."
            )
        return profile
    path = locate(target, precision, toolkit, Path())
    try:
        profile = Profile.model_validate(_merged(path, precision, toolkit, ()))
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in error.errors()]
        raise NpufitError(f"correct these keys of {path}: " + "; ".join(faults)) from error
    if precision not in (None, profile.precision):
        raise NpufitError(f"{path} is for {profile.precision}. Leave out --precision {precision}.")
    limits = {
        operator: [limit for limit in own if limit.precision in (None, profile.precision)]
        for operator, own in profile.limits.items()
    }
    return profile.model_copy(update={"limits": limits})


def inherited(
    header: dict[str, Any], folder: Path
) -> tuple[dict[str, str], dict[str, list[Limit]]]:
    """The operators and limits that a profile with this header in `folder` starts from."""
    if "inherits" not in header:
        return {}, {}
    precision, toolkit = header.get("precision"), header.get("toolkit")
    parent = _merged(locate(header["inherits"], precision, toolkit, folder), precision, toolkit, ())
    limits = parent.get("limits", {})
    return parent.get("operators", {}), {
        name: [Limit.model_validate(limit) for limit in limits[name]] for name in limits
    }


def read_toml(path: Path) -> dict[str, Any]:
    try:
        content = tomllib.loads(read_text(path))
    except OSError as error:
        raise NpufitError(
            f"cannot read the profile {path}: {error.strerror}. Correct its path."
        ) from error
    except ValueError as error:
        raise NpufitError(f"cannot read the profile {path}: {error}. Give UTF-8 TOML.") from error
    version = content.get("format")
    if not isinstance(version, int):
        raise NpufitError(f"{path} lacks the key format. Start it with: format = {FORMAT_VERSION}")
    if version > FORMAT_VERSION:
        raise NpufitError(
            f"{path} has profile format {version}, and this npufit reads up to "
            f"{FORMAT_VERSION}. Upgrade npufit."
        )
    return content


def _merged(
    path: Path, precision: str | None, toolkit: str | None, heirs: tuple[Path, ...]
) -> dict[str, Any]:
    if path.resolve() in heirs:
        raise NpufitError(f"{path} inherits from itself. Correct the key inherits.")
    own = read_toml(path)
    if "inherits" not in own:
        return own
    parent_name = str(own.pop("inherits"))
    precision, toolkit = own.get("precision", precision), own.get("toolkit", toolkit)
    try:
        parent_path = locate(parent_name, precision, toolkit, path.parent)
        if not parent_path.exists():
            raise NpufitError(f"there is no {parent_path}. Give a path from the profile's folder.")
    except NpufitError as error:
        raise NpufitError(f"the key inherits of {path}: {error}") from None
    parent = _merged(parent_path, precision, toolkit, (*heirs, path.resolve()))
    for table in (own, parent):
        if not all(isinstance(table.get(key, {}), dict) for key in ("limits", *_BY_KEY)):
            return parent | own | table  # validation names the key
    operators, added = own.get("operators", {}), own.get("limits", {})
    # To state an operator again is to start it afresh; otherwise limits add up.
    limits = {key: rows for key, rows in parent.get("limits", {}).items() if key not in operators}
    for key, rows in added.items():
        limits[key] = limits.get(key, []) + rows if isinstance(rows, list) else rows
    stated = (key for key in _BY_KEY if key in own)
    tables = {key: parent.get(key, {}) | own[key] for key in stated}
    return parent | own | tables | {"limits": limits}
