"""Fit a trained model to an NPU, and show that it is still the same model."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from npufit.errors import NpufitError
from npufit.version import __version__

if TYPE_CHECKING:
    from npufit.importers.expansion import register_expansion
    from npufit.stages.bench import bench
    from npufit.stages.build import build
    from npufit.stages.catalog import sdk_install, sdk_list, targets
    from npufit.stages.check import check
    from npufit.stages.diff import diff
    from npufit.stages.explain import explain
    from npufit.stages.export import export
    from npufit.stages.fix import fix
    from npufit.stages.load import load, load_pool
    from npufit.stages.probe import probe
    from npufit.stages.quantize import quantize
    from npufit.stages.reduce import reduce
    from npufit.stages.run import run, verify
    from npufit.stages.runtime_file import pack_runtime
    from npufit.stages.strip import strip
    from npufit.stages.sweep import sweep

__all__ = [
    "NpufitError",
    "__version__",
    "bench",
    "build",
    "check",
    "diff",
    "explain",
    "export",
    "fix",
    "load",
    "load_pool",
    "pack_runtime",
    "probe",
    "quantize",
    "reduce",
    "register_expansion",
    "run",
    "sdk_install",
    "sdk_list",
    "strip",
    "sweep",
    "targets",
    "verify",
]

# Imported on first use: `--help` and a board must not pay for onnx.
_STAGE_OF = {
    "bench": "bench",
    "build": "build",
    "check": "check",
    "diff": "diff",
    "explain": "explain",
    "export": "export",
    "fix": "fix",
    "pack_runtime": "runtime_file",
    "probe": "probe",
    "quantize": "quantize",
    "reduce": "reduce",
    "strip": "strip",
    "sweep": "sweep",
    "load": "load",
    "load_pool": "load",
    "run": "run",
    "verify": "run",
    "sdk_install": "catalog",
    "sdk_list": "catalog",
    "targets": "catalog",
}


def __getattr__(name: str) -> Any:
    if name == "register_expansion":
        return import_module("npufit.importers.expansion").register_expansion
    if name not in _STAGE_OF:
        raise AttributeError(f"module 'npufit' has no attribute {name!r}")
    return getattr(import_module(f"npufit.stages.{_STAGE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
