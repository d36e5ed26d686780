"""Results of compilers, kept by the content of what went in, npufit's and plug-ins' code too."""

import hashlib
import inspect
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from npufit.errors import NpufitError
from npufit.files import sha256, staging
from npufit.runtime.plugins import vendors
from npufit.tensors.spec import Array

_MOST_BYTES = 2 << 30
_CHECKSUM = "checksum"
_PACKAGE = Path(__file__).parent.parent


@cache
def _code() -> str:
    """A version number would not do: it stays the same while a clone is updated or edited."""
    files = sorted(file for kind in ("py", "toml") for file in _PACKAGE.rglob(f"[!.]*.{kind}"))
    for kind in map(type, vendors().values()):
        if not kind.__module__.startswith("npufit."):
            files += sorted(_sources(Path(inspect.getfile(kind))))
    return sha256(*files)


def _sources(module: Path) -> Iterable[Path]:
    """All of its package, or the file alone where it lies in none."""
    in_package = module.with_name("__init__.py").exists()
    return module.parent.rglob("[!.]*.py") if in_package else [module]


def key_of(files: Iterable[Path], feeds: Iterable[Iterable[Array]], *settings: object) -> str:
    """`settings` must hold the version of the toolkit that makes the result."""
    digest = hashlib.sha256(repr((_code(), sha256(*files), settings)).encode())
    for feed in feeds:
        for array in feed:
            digest.update(repr((array.dtype, array.shape)).encode() + array.tobytes())
    return digest.hexdigest()


def folder_for(kind: str) -> Path:
    return Path(os.environ.get("NPUFIT_CACHE") or platformdirs.user_cache_path("npufit")) / kind


def _root() -> Path:
    return folder_for("compiles")


def _checksum_of(folder: Path) -> str:
    return sha256(*sorted(path for path in folder.iterdir() if path.name != _CHECKSUM))


def fetch(key: str, folder: Path) -> bool:
    """Copies an entry into the empty `folder`. A damaged one is dropped, and is a miss."""
    entry = _root() / key
    with suppress(OSError):
        for file in entry.iterdir():  # without the modes, as the cache may be read-only
            shutil.copyfile(file, folder / file.name)
        if (folder / _CHECKSUM).read_bytes() == _checksum_of(folder).encode():
            with suppress(OSError):
                os.utime(entry)
            return True
    shutil.rmtree(entry, ignore_errors=True)
    for stray in folder.iterdir():
        stray.unlink()
    return False


def store(key: str, folder: Path) -> None:
    """A cache that cannot be written, or that another build wrote first, is no fault."""
    with suppress(OSError, NpufitError), staging(_root() / key) as stage:
        entry = shutil.copytree(folder, stage / key)
        (entry / _CHECKSUM).write_bytes(_checksum_of(entry).encode())
        entry.rename(_root() / key)
        _drop_least_used()


def _drop_least_used() -> None:
    total = 0
    for entry in sorted(_root().glob("[!.]*"), key=lambda path: -path.stat().st_mtime):
        total += sum(file.stat().st_size for file in entry.iterdir())
        if total > _MOST_BYTES:
            shutil.rmtree(entry, ignore_errors=True)
