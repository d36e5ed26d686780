"""Vendor toolchains, each in a Python environment of its own."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import platformdirs

from npufit import progress
from npufit.backends.worker import vendor_environment
from npufit.errors import NpufitError, choices

# Written last, so an environment without it is one whose installation was interrupted.
_COMPLETE = "npufit-complete"


@dataclass(frozen=True)
class Recipe:
    name: str
    distribution: str
    # Newest first.
    versions: Sequence[str]
    pythons: Sequence[str]
    # Whose software it is, and how large.
    licence_note: str
    # The arguments of each `pip install`, for a version.
    installs: Callable[[str], Sequence[Sequence[str]]]
    # A statement that works only in a sound environment.
    check_statement: str
    # One that prints its version, without the slow import.
    version_statement: str
    # Packages from conda-forge, Python among them. With none, it is a venv of one of `pythons`.
    conda: Sequence[str] = ()
    # A statement that mends the new environment, after pip.
    setup_statement: str = "pass"

    @property
    def variable(self) -> str:
        return f"NPUFIT_{self.name.upper()}_PYTHON"


@dataclass(frozen=True)
class Environment:
    python: Path
    version: str


def find(recipe: Recipe, version: str | None) -> Environment | None:
    """The environment that the user names, else the newest that npufit made."""
    if named := os.environ.get(recipe.variable):
        python = Path(shutil.which(named) or named).absolute()
        own = _version_in(python, recipe.version_statement)
        if own is None:
            raise NpufitError(
                f"{recipe.variable} is {named}, which is not a Python that has "
                f"{recipe.distribution}. Correct it, or unset it and run: npufit sdk install "
                f"{recipe.name}"
            )
        if version in (None, own):
            return Environment(python, own)
    made = (_made(recipe, known) for known in recipe.versions if version in (None, known))
    return next(filter(None, made), None)


def preferring(recipe: Recipe, version: str | None) -> Environment:
    """For a bundle: the version that built it, or else any."""
    return find(recipe, version) or require(recipe, None)


def require(recipe: Recipe, version: str | None) -> Environment:
    if found := find(recipe, version):
        return found
    which, option = (f" {version}", f" --toolkit {version}") if version else ("", "")
    raise NpufitError(
        f"{recipe.distribution}{which} is not installed. "
        f"Install it with: npufit sdk install {recipe.name}{option}"
    )


def install(recipe: Recipe, version: str | None) -> Environment:
    from filelock import FileLock

    version = version or recipe.versions[0]
    if version not in recipe.versions:
        raise NpufitError(f"there is no recipe for {version}. {choices(version, recipe.versions)}")
    folder = _folder(recipe, version)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        made = _made(recipe, version)
        if made and _ask(made.python, recipe.check_statement) is not None:
            return made
        create = _creation(recipe, folder)
        progress.announce(f"{recipe.licence_note} It goes to {folder}")
        if folder.exists():
            # pip takes a half-written package for a whole one, so nothing of it is kept. What
            # pip had downloaded is in its cache.
            progress.announce("An earlier installation is incomplete; starting it again.")
            (folder / _COMPLETE).unlink(missing_ok=True)
            shutil.rmtree(folder)
        progress.step("making a Python environment")
        _run(create)
        for arguments in recipe.installs(version):
            progress.step(f"pip install {' '.join(arguments)}")
            _run([_python(folder), "-m", "pip", "install", "--no-input", *arguments])
        _run([_python(folder), "-c", recipe.setup_statement])
        progress.step(f"starting {recipe.distribution} once")
        _run([_python(folder), "-c", recipe.check_statement])
        (folder / _COMPLETE).touch()
    return Environment(_python(folder), version)


def _folder(recipe: Recipe, version: str) -> Path:
    home = os.environ.get("NPUFIT_HOME") or platformdirs.user_data_path("npufit")
    return Path(home).absolute() / "sdk" / f"{recipe.name}-{version}"


def _python(folder: Path) -> Path:
    return folder / "bin" / "python"


def _made(recipe: Recipe, version: str) -> Environment | None:
    folder = _folder(recipe, version)
    complete = (folder / _COMPLETE).exists() and _python(folder).exists()
    return Environment(_python(folder), version) if complete else None


@cache
def _version_in(python: Path, statement: str) -> str | None:
    return _ask(python, statement)


def _creation(recipe: Recipe, folder: Path) -> list[str | Path]:
    if platform.system() != "Linux":
        raise NpufitError(f"{recipe.distribution} runs on Linux only. Use WSL or a container.")
    if not recipe.conda:
        return [_base_python(recipe), "-m", "venv", folder]
    manager = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if manager is None:
        raise NpufitError(
            f"{recipe.distribution} needs micromamba or conda, and neither is on PATH. micromamba "
            "is one file: see Installation at https://mamba.readthedocs.io"
        )
    channel = ["--override-channels", "--channel", "conda-forge"]
    return [manager, "create", "--yes", "--prefix", folder, *channel, *recipe.conda]


def _base_python(recipe: Recipe) -> str:
    for python in (sys.executable, *(f"python{version}" for version in recipe.pythons)):
        if _ask(python, "import sys; print('%d.%d' % sys.version_info[:2])") in recipe.pythons:
            return python
    raise NpufitError(
        f"{recipe.distribution} needs Python {' or '.join(recipe.pythons)}. Put one of them on "
        f"PATH, for example as python{recipe.pythons[0]}. You need not install npufit again."
    )


def _ask(python: Path | str, code: str) -> str | None:
    """What the code prints, or None if it fails."""
    try:
        return _run([python, "-I", "-c", code]).strip()
    except (OSError, NpufitError):
        return None


def _run(command: Sequence[str | Path]) -> str:
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=vendor_environment(),
    )
    if done.returncode:
        tail = "\n".join((done.stdout + done.stderr).strip().splitlines()[-8:])
        raise NpufitError(
            f"`{' '.join(map(str, command))}` failed:\n{tail}\nCorrect that, and install again."
        )
    return done.stdout
