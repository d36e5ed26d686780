"""What the commands that only list things return."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

CodeKind = Literal["finding", "exact rule", "approximate rule"]


@dataclass(frozen=True)
class Explanation:
    code: str
    kind: CodeKind
    summary: str
    text: str


@dataclass(frozen=True)
class ExplainResult:
    ok: bool
    codes: tuple[Explanation, ...]


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    precisions: tuple[str, ...]
    toolchain: str
    installed: str | None


@dataclass(frozen=True)
class TargetsResult:
    ok: bool
    targets: tuple[Target, ...]


@dataclass(frozen=True)
class Sdk:
    name: str
    version: str
    installed: bool
    python: Path | None


@dataclass(frozen=True)
class SdkResult:
    ok: bool
    sdks: tuple[Sdk, ...]


@dataclass(frozen=True)
class RuntimeResult:
    ok: bool
    output: Path


@dataclass(frozen=True)
class ExportResult:
    ok: bool
    output: Path
    header: Path
    # The CMake variables that name the libraries which it needs.
    variables: tuple[str, ...]
    notices: tuple[str, ...]
    # Whether it has the call and the program `predict`.
    predicts: bool = False
    # For an NPU: the CMake preset of the system that its boards usually run.
    preset: str | None = None
