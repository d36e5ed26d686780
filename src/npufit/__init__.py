"""Fit a trained model to an NPU, and show that it is still the same model."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from npufit.errors import NpufitError
from npufit.version import __version__

if TYPE_CHECKING:
    from npufit.commands.bench import bench
    from npufit.commands.build import build
    from npufit.commands.catalog import sdk_install, sdk_list, targets
    from npufit.commands.check import check
    from npufit.commands.diff import diff
    from npufit.commands.explain import explain
    from npufit.commands.export import export
    from npufit.commands.fix import fix
    from npufit.commands.load import load, load_pool
    from npufit.commands.probe import probe
    from npufit.commands.quantize import quantize
    from npufit.commands.reduce import reduce
    from npufit.commands.run import run, verify
    from npufit.commands.runtime_file import pack_runtime
    from npufit.commands.strip import strip
    from npufit.commands.sweep import sweep
    from npufit.importing.expansion import register_expansion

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
# The other functions are in the file of their own name, in commands/.
_MODULE_OF = {
    "load_pool": "commands.load",
    "pack_runtime": "commands.runtime_file",
    "register_expansion": "importing.expansion",
    "verify": "commands.run",
    **dict.fromkeys(("sdk_install", "sdk_list", "targets"), "commands.catalog"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'npufit' has no attribute {name!r}")
    module = _MODULE_OF.get(name, f"commands.{name}")
    return getattr(import_module(f"npufit.{module}"), name)


def __dir__() -> list[str]:
    return __all__
