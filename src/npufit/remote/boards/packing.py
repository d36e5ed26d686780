"""The runtime as one zip file, which Python imports from, or runs as a program."""

import ast
import zipfile
from collections.abc import Iterator
from pathlib import Path

OLDEST_PYTHON = (3, 8)
_PACKAGE = Path(__file__).parents[2]
# With all that these import as they load. What a function imports is for a PC alone.
_ROOTS = (
    "runtime/*",
    "vendors/*/__init__.py",
    "cli/on_board.py",
    "remote/boards/agent.py",
    "commands/load.py",
)
_MAIN = "from npufit.cli.on_board import main\n\nraise SystemExit(main())\n"


def runtime_files() -> list[Path]:
    found, waiting = set[Path](), [p for root in _ROOTS for p in _PACKAGE.glob(root) if p.is_file()]
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            waiting += _imported_by(file) if file.suffix == ".py" else []
    return sorted(found)


def _imported_by(file: Path) -> Iterator[Path]:
    names = [".".join(file.parent.relative_to(_PACKAGE.parent).parts)]
    for node in ast.parse(file.read_bytes()).body:
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{name.name}" for name in node.names]
    for parts in (name.split(".") for name in names if name.partition(".")[0] == _PACKAGE.name):
        for path in (_PACKAGE.joinpath(*parts[1:end]) for end in range(1, len(parts) + 1)):
            yield from filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py")))


def write_runtime(output: Path) -> None:
    with output.open("wb") as file:
        file.write(b"#!/usr/bin/env python3\n")
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("__main__.py", _MAIN)
            for path in runtime_files():
                archive.writestr(path.relative_to(_PACKAGE.parent).as_posix(), path.read_bytes())
    output.chmod(output.stat().st_mode | 0o111)
