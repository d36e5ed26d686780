"""The commands. Each calls the function of the same name."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from npufit.cli.options import INPUTS, OPTIONS, SEVERAL_SHAPES, names
from npufit.errors import NpufitError
from npufit.version import __version__


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # Options that are not given take the Python function's defaults.
        super().__init__(**settings, allow_abbrev=False, argument_default=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        raise NpufitError(f"{message}. See `{self.prog} --help`.")


_PICTURE_OPTIONS = ("--mean", "--std", "--channel-order", "--resize", "--threshold", "--overlap")
_TAIL_OPTIONS = ("--decode", "--anchors")
_MODEL_OPTIONS = (
    *("model", "--target", "--inputs", "--shape", "--constant", "--outputs"),
    *("--precision", "--toolkit", "--tolerance", "--disable-rule"),
    *("--opset", *_PICTURE_OPTIONS, *_TAIL_OPTIONS),
)


def _command(
    commands: Any, function: str, summary: str, options: Sequence[str] = (), output: str = ""
) -> argparse.ArgumentParser:
    name = function.rpartition("_")[2]
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(function=function)
    if output:
        parser.add_argument("-o", "--output", required=True, metavar=output, help="what to write")
    shortened = function in ("build", "check", "fix", "quantize")
    for option in (*options, *["--verbose"] * shortened, "--json"):
        own = SEVERAL_SHAPES if function in ("build", "sweep") and option == "--shape" else {}
        parser.add_argument(option, **OPTIONS[option] | own)
    return parser


def _add_sweep(commands: Any) -> None:
    options = ("--scheduler", "--workers", "--timeout", "--shape", "--approximate", "--tolerance")
    shared = ("--task", *_PICTURE_OPTIONS, "--threads", "--budget")
    summary = "build many models for many targets, and make one table"
    sweep = _command(commands, "sweep", summary, (*options, *shared), "DIR")
    sweep.add_argument("models", **OPTIONS["model"], nargs="+")
    lists: dict[str, Any] = {"type": names, "action": "extend", "metavar": "A,B"}
    targets = "names from `npufit targets`, or profile files"
    sweep.add_argument("--target", dest="targets", required=True, help=targets, **lists)
    sweep.add_argument("--precision", dest="precisions", **OPTIONS["--precision"], **lists)
    inputs = "samples, as for build; in the path, {model} stands for each model's name"
    sweep.add_argument("--inputs", metavar="PATH", help=inputs)


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="npufit",
        description="Fit a trained model to an NPU, and show that it is still the same model.",
        epilog="Exit status: 0 done, 1 it does not fit or differs, 2 bad input, 3 npufit's fault.",
    )
    parser.add_argument("--version", action="version", version=f"npufit {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    check = _command(
        commands,
        "check",
        "say what will not run on the chip, and why",
        (*_MODEL_OPTIONS, "--task", "--report"),
    )
    fix_options = (*_MODEL_OPTIONS, "--task", "--approximate", "--expected", "--budget")
    fix = _command(
        commands, "fix", "write an equivalent model that fits the chip", fix_options, "OUT.onnx"
    )
    edge_options = ("--input-format", "--raw-outputs", "--no-repair")
    placement = ("--place", "--colocate", "--strict-placement")
    build_options = (
        *fix_options,
        *edge_options,
        *placement,
        "--names",
        "--state",
        "--max-length",
        "--labels",
        "--engine",
        "--tune",
        "--strict",
        "--threads",
        "--vendor-option",
    )
    build = _command(commands, "build", "fit, compile and verify a model", build_options, "DIR")
    for command, default in ((check, "no"), (fix, "if it is installed"), (build, "yes")):
        command.add_argument(
            "--compiler",
            action=argparse.BooleanOptionalAction,
            help=f"whether to ask the vendor's compiler (default: {default})",
        )
    quantize_options = (
        "model",
        "--shape",
        "--constant",
        "--outputs",
        "--tolerance",
        "--task",
        "--labels",
        *_PICTURE_OPTIONS,
        *_TAIL_OPTIONS,
        "--no-repair",
        "--budget",
    )
    quantize = _command(
        commands, "quantize", "write a model as QDQ int8", quantize_options, "OUT.onnx"
    )
    quantize.add_argument("--inputs", default=None, metavar="PATH", help=INPUTS)
    strip_options = ("model", "--inputs", "--shape", "--outputs")
    _command(commands, "strip", "give a QDQ model integer edges", strip_options, "OUT.onnx")
    run_options = ("bundle", "--threads", "--core-mask", "--raw", "--dump")
    run = _command(commands, "run", "run a bundle on samples", run_options, "OUT.npz")
    run.add_argument("--inputs", required=True, metavar="PATH", help=INPUTS)
    predict_options = ("bundle", "--draw", "--threshold", "--overlap", "--threads", "--core-mask")
    predict = _command(commands, "predict", "give the result for each picture", predict_options)
    predict.add_argument("--inputs", required=True, metavar="PATH", help="a picture or a folder")
    as_given = [name for name in _MODEL_OPTIONS if name not in ("--target", "--disable-rule")]
    diff_options = (
        *as_given,
        "other",
        "--task",
        "--labels",
        "--vendor-option",
        "--report",
        "--budget",
    )
    diff = _command(commands, "diff", "name the first layer that differs", diff_options)
    diff.add_argument("--target", help="in place of OTHER: this target's build of the model")
    reduce_options = (*as_given, "--target", "--vendor-option", "--random-weights", "--budget")
    summary = "write the smallest model that still fails"
    _command(commands, "reduce", summary, reduce_options, "OUT.onnx")
    verify_options = ("bundle", "--tolerance", "--core-mask", "--on")
    _command(commands, "verify", "compare a bundle with the original", verify_options)
    bench_options = ("models", "--inputs", "--shape", "--engine", "--threads", "--seconds")
    _command(commands, "bench", "time bundles and models side by side", (*bench_options, "--on"))
    summary = "write a bundle as a CMake project in C"
    _command(commands, "export", summary, ("bundle", "--plain-c"), "FOLDER")
    summary = "write what a board needs of npufit, as one file"
    _command(commands, "pack_runtime", summary, output="npufit.pyz")
    _add_sweep(commands)
    _command(commands, "targets", "list the targets")
    _command(commands, "explain", "say what a finding's or a rule's code means", ("code",))
    probe_options = (
        "--target",
        "--precision",
        "--toolkit",
        "--operators",
        "--threads",
        "--on",
        "--scheduler",
    )
    _command(commands, "probe", "measure the installed compiler", probe_options, "OUT.toml")
    sdk = commands.add_parser("sdk", help="install or list vendor toolchains")
    actions = sdk.add_subparsers(required=True, metavar="ACTION")
    _command(actions, "sdk_install", "install a vendor's toolchain", ("name", "--toolkit"))
    _command(actions, "sdk_list", "list the vendor toolchains")
    return parser
