"""Fit a trained model to an NPU, and show that it is still the same model."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from npufit.errors import NpufitError as NpufitError
from npufit.version import __version__ as __version__

if TYPE_CHECKING:
    from npufit.commands.bench import bench as bench
    from npufit.commands.build import build as build
    from npufit.commands.catalog import sdk_install as sdk_install
    from npufit.commands.catalog import sdk_list as sdk_list
    from npufit.commands.catalog import targets as targets
    from npufit.commands.check import check as check
    from npufit.commands.diff import diff as diff
    from npufit.commands.explain import explain as explain
    from npufit.commands.export import export as export
    from npufit.commands.fix import fix as fix
    from npufit.commands.load import load as load
    from npufit.commands.load import load_pool as load_pool
    from npufit.commands.predict import predict as predict
    from npufit.commands.probe import probe as probe
    from npufit.commands.quantize import quantize as quantize
    from npufit.commands.reduce import reduce as reduce
    from npufit.commands.run import run as run
    from npufit.commands.run import verify as verify
    from npufit.commands.runtime_file import pack_runtime as pack_runtime
    from npufit.commands.strip import strip as strip
    from npufit.commands.sweep import sweep as sweep
    from npufit.importing.expansion import register_expansion as register_expansion
else:
    # Imported on first use: `--help` and a board must not pay for onnx.
    _IN_A_FILE_OF_THEIR_NAME = (
        *("bench", "build", "check", "diff", "explain", "export", "fix", "load", "predict"),
        *("probe", "quantize", "reduce", "run", "strip", "sweep"),
    )
    _MODULE_OF = {
        **{name: f"commands.{name}" for name in _IN_A_FILE_OF_THEIR_NAME},
        **dict.fromkeys(("sdk_install", "sdk_list", "targets"), "commands.catalog"),
        "load_pool": "commands.load",
        "pack_runtime": "commands.runtime_file",
        "register_expansion": "importing.expansion",
        "verify": "commands.run",
    }
    __all__ = ["NpufitError", "__version__", *sorted(_MODULE_OF)]

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'npufit' has no attribute {name!r}")
        return getattr(import_module(f"npufit.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
