"""Each option of the command line. Its destination is a keyword of the command's function."""

import argparse
import ast
import json
import re
import sys
from contextlib import suppress
from typing import Any, get_args

from npufit.kinds import Task
from npufit.precisions import PRECISION_OPTIONS


class _Collect(argparse.Action):
    """Repeated NAME=VALUE options, as one mapping."""

    def __call__(
        self, parser: object, namespace: argparse.Namespace, values: Any, option: object = None
    ) -> None:
        earlier, (name, value) = getattr(namespace, self.dest, {}), values
        value = self.repeated(name, earlier[name], value) if name in earlier else value
        setattr(namespace, self.dest, earlier | {name: value})

    def repeated(self, name: str, earlier: Any, value: Any) -> Any:
        """The value of a name that is given again."""
        return value


class _CollectOnce(_Collect):
    def repeated(self, name: str, earlier: Any, value: Any) -> Any:
        raise argparse.ArgumentError(self, f"{name!r} is named twice. Give it once")


class _CollectShape(_Collect):
    def repeated(self, name: str, earlier: Any, value: Any) -> Any:
        if value != earlier:
            note = f"only the last --shape of {name!r} counts here; `npufit build` takes several"
            print(f"note: {note}", file=sys.stderr)
        return value


class _CollectShapes(_Collect):
    def repeated(self, name: str, earlier: Any, value: Any) -> Any:
        return [*(earlier if isinstance(earlier[0], list) else [earlier]), value]


def _pair(text: str) -> tuple[str, str]:
    name, _, output = text.partition("=")
    if not name or not output:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form INPUT=OUTPUT")
    return name, output


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"[\[(]? *\d{1,18}( *[,x] *\d{1,18})* *[\])]?", sizes, re.I):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=1,3,224,224")
    return name, [int(size) for size in re.findall(r"\d+", sizes)]


def _setting(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form KEY=VALUE")
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            json.dumps(literal := parse(value))  # the manifest holds no set and no bytes
            return key, literal
    return key, value


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.strip("[]()").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form 123.7,116.3,103.5") from None


INPUTS = "samples: a .npz by input name, a .npy, a picture, a folder of them, or a dataset.txt"
OPTIONS: dict[str, dict[str, Any]] = {
    "model": {
        "metavar": "MODEL",
        "help": "ONNX, .pt2, a frozen .pb, a SavedModel, Keras or TFLite",
    },
    "bundle": {"metavar": "DIR", "help": "a bundle from `npufit build`"},
    "name": {"metavar": "SDK", "help": "rknn, horizon, qualcomm or sophgo"},
    "--target": {
        "required": True,
        "help": "a name from `npufit targets`, a board, or a profile file; check also takes all",
    },
    "--inputs": {"metavar": "PATH", "help": f"{INPUTS} (default: seeded random values)"},
    "--shape": {
        "dest": "shapes",
        "type": _shape,
        "action": _CollectShape,
        "metavar": "NAME=1,3,224,224",
        "help": "pin an input's symbolic sizes; may be repeated",
    },
    "--constant": {
        "dest": "constants",
        "type": _setting,
        "action": _CollectOnce,
        "metavar": "NAME=VALUE",
        "help": "pin an input to a number, a list or a .npy, and remove it; may be repeated",
    },
    "--state": {
        "type": _pair,
        "action": _CollectOnce,
        "metavar": "INPUT=OUTPUT",
        "help": "that output is that input at the next step; may be repeated",
    },
    "--max-length": {
        "type": int,
        "metavar": "N",
        "help": "give a decoder's growing cache a fixed size of N tokens",
    },
    "--outputs": {
        "type": names,
        "action": "extend",
        "metavar": "A,B",
        "help": "end the model at these tensors",
    },
    "--precision": {
        "help": f"{', '.join(PRECISION_OPTIONS)} (default: the first that the target has)"
    },
    "--toolkit": {"metavar": "V", "help": "the version of the vendor's toolchain"},
    "--tolerance": {
        "type": float,
        "metavar": "X",
        "help": "a limit of your own for the error, as a share of the range, in int8 of the spread",
    },
    "--task": {
        "action": "append",
        "metavar": "[OUTPUT=]TASK",
        "help": f"what the outputs mean: {', '.join(get_args(Task))} (default: inferred)",
    },
    "--labels": {
        "metavar": "PATH",
        "help": "ground truth, for the task's metric: class folders, a CSV, YOLO or COCO files",
    },
    "--disable-rule": {
        "dest": "disable_rules",
        "type": names,
        "action": "extend",
        "metavar": "CODE",
        "help": "keep a rule from firing, by its code or its finding's; may be repeated",
    },
    "--approximate": {
        "action": "store_true",
        "help": "also allow rewrites that are approximate, or hold on a range of values only",
    },
    "code": {"metavar": "CODE", "nargs": "?", "help": "such as NF101 (default: list them all)"},
    "--operators": {
        "type": names,
        "action": "extend",
        "metavar": "A,B",
        "help": "probe these operators only",
    },
    "--opset": {"type": int, "metavar": "N", "help": "convert to this opset, 11 or later"},
    "--mean": {
        "type": _numbers,
        "metavar": "R,G,B",
        "help": "the model takes (pixel - mean) / std, for pixels from 0 to 255",
    },
    "--std": {"type": _numbers, "metavar": "R,G,B", "help": "see --mean"},
    "--channel-order": {"metavar": "ORDER", "help": "of the model's input: rgb (default) or bgr"},
    "--resize": {
        "metavar": "MODE",
        "help": "how a picture reaches the model's size: stretch (default), letterbox or crop",
    },
    "--input-format": {
        "metavar": "FORMAT",
        "help": "take a camera's frames: rgb8, bgr8, gray8, nv12 or nv12-video",
    },
    "--decode": {
        "metavar": "NAME|FILE.onnx",
        "help": "what turns the outputs into a result: a family such as yolov5, classes, text, "
        "mask, probability, or a graph of your own (default: what the model's graph shows)",
    },
    "--anchors": {
        "metavar": "W,H,...|FILE",
        "help": "for --decode yolov5 and ssd: each anchor's width and height in pixels",
    },
    "--names": {"metavar": "FILE", "help": "the classes' names or the characters, one a line"},
    "--threshold": {"type": float, "metavar": "X", "help": "the least score of a result"},
    "--overlap": {
        "type": float,
        "metavar": "X",
        "help": "the overlap (IoU) over which a box suppresses a weaker one of its class",
    },
    "--draw": {"metavar": "FOLDER", "help": "also write each picture with its result drawn on it"},
    "--raw-outputs": {
        "action": "store_true",
        "help": "end an int8 build in integers, and write their scales",
    },
    "--no-repair": {
        "dest": "repair",
        "action": "store_false",
        "help": "in int8, keep no layer in a higher precision",
    },
    "--raw": {"action": "store_true", "help": "write the integers of a --raw-outputs build"},
    "--strict": {"action": "store_true", "help": "fail the build if a layer runs on the CPU"},
    "--threads": {"type": int, "metavar": "N", "help": "how many cores to use (default: all)"},
    "--vendor-option": {
        "dest": "vendor_options",
        "type": _setting,
        "action": _Collect,
        "metavar": "K=V",
        "help": "pass a setting to the compiler or engine; may be repeated",
    },
    "--plain-c": {
        "action": argparse.BooleanOptionalAction,
        "help": "compile the CPU's parts to C, for a board without onnxruntime (default: by chip)",
    },
    "--on": {"metavar": "BOARD", "help": "run on ssh://[USER@]HOST[:PORT] or adb://[SERIAL]"},
    "--core-mask": {"metavar": "CORES", "help": "NPU cores: auto, 0, 1, 2, 0_1, 0_1_2 or all"},
    "other": {"metavar": "OTHER", "nargs": "?", "help": "a model, a bundle or a dump folder"},
    "--report": {"metavar": "FILE", "help": "also write the result as one HTML page"},
    "--dump": {"metavar": "FOLDER", "help": "also write each layer's output, for `npufit diff`"},
    "--random-weights": {
        "action": "store_true",
        "help": "replace the weights and inputs with random ones, if the failure survives that",
    },
    "--expected": {
        "metavar": "PATH",
        "help": "the original's outputs for --inputs, as the reference",
    },
    "--place": {
        "action": "append",
        "metavar": "NODES=DEVICE",
        "help": "put an operator type or a name pattern on npu, cpu or cuda; may be repeated",
    },
    "--colocate": {
        "type": names,
        "action": "append",
        "metavar": "A,B",
        "help": "keep these nodes or name patterns on one device; may be repeated",
    },
    "--strict-placement": {
        "action": "store_true",
        "help": "fail the build if a node cannot run where it is placed",
    },
    "--engine": {"help": "what runs the layers on the CPU: onnxruntime (default), openvino or tvm"},
    "--tune": {
        "type": float,
        "metavar": "SECONDS",
        "help": "look this long for the fastest forms; for cpu also engines and settings",
    },
    "models": {"metavar": "DIR|MODEL", "nargs": "+", "help": "bundles, and models for each engine"},
    "--seconds": {"type": float, "metavar": "S", "help": "how long to time each (default: 3)"},
    "--budget": {
        "type": float,
        "metavar": "SECONDS",
        "help": "stop searching after this long, and keep the best result so far",
    },
    "--scheduler": {
        "metavar": "ADDRESS",
        "help": "use the workers of this Dask scheduler (default: this machine)",
    },
    "--workers": {
        "type": int,
        "metavar": "N",
        "help": "how many builds run at once on this machine (default: by its cores and memory)",
    },
    "--timeout": {
        "type": float,
        "metavar": "SECONDS",
        "help": "stop a build that takes longer (default: an hour, or by --budget)",
    },
    "--verbose": {"action": "store_true", "help": "print every finding, rewrite and note"},
    "--json": {"action": "store_true", "help": "print one JSON object and nothing else"},
}
SEVERAL_SHAPES: dict[str, Any] = {
    "action": _CollectShapes,
    "help": "pin an input's symbolic sizes; repeat one name for several shapes in one bundle",
}
