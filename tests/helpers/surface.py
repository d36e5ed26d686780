"""npufit's public surface as data. The same code describes a release and today's npufit."""

import argparse
import contextlib
import dataclasses
import functools
import inspect
import io
import json
import os
import re
import shutil
import tempfile
import typing
from pathlib import Path

import npufit
from npufit.cli.main import main
from npufit.cli.parser import make_parser

_RELEASED = Path(__file__).resolve().parents[1] / "released"
RELEASES = [_RELEASED / commit for commit in ("9d7565f", "dd7deea")]
# Each runs in the folder that `copy_files` makes.
COMMANDS_OF_9D7565F = {
    "check": "check models/dilated.onnx --target rk3588",
    "check all": "check models/net.onnx --target all",
    "fix": "fix models/negative.onnx --target rk3588 --no-compiler -o fixed.onnx",
    "build": "build models/net.onnx --target cpu -o out",
    "build int8": "build models/net.onnx --target cpu --precision int8 --inputs x.npy -o out",
    "build parts": "build models/product.onnx --target rk3588 --no-compiler --place MatMul=cpu "
    "-o out",
    "build tuned": "build models/net.onnx --target cpu --engine onnxruntime --tune 1 -o out",
    "quantize": "quantize models/net.onnx --inputs x.npy -o int8.onnx",
    "strip": "strip models/qdq.onnx -o integers.onnx",
    "run": "run onnxruntime-fp32 --inputs x.npy -o y.npz --dump layers",
    "verify": "verify onnxruntime-fp32",
    "diff": "diff models/net.onnx models/other.onnx",
    "bench": "bench onnxruntime-fp32 --seconds 0.1 --threads 1",
    "explain": "explain NF101",
    "targets": "targets",
    "sdk list": "sdk list",
    "error": "verify models",
    "check compiler": "check models/net.onnx --target rk3588 --compiler",
    "reduce": "reduce models/dilated.onnx --target rk3588 -o reduced.onnx",
    "probe": "probe --target rk3588 --operators Abs --threads 1 -o probed.toml",
}
COMMANDS = COMMANDS_OF_9D7565F | {
    "build state": "build models/cell.onnx --target cpu --state h=h_out -o out",
    "build shapes": "build models/wide.onnx --target cpu --shape x=1,3,8,4 --shape x=1,3,8,6 "
    "-o out",
    "build labels": "build models/classes.onnx --target cpu --inputs x.npy --labels labels.csv "
    "--task classes -o out",
    "build compiled": "build models/net.onnx --target rk3588 -o out",
    "run state": "run state --inputs steps.npz -o y.npz",
    "verify shapes": "verify shapes",
    "export": "export state -o c",
    "runtime": "runtime -o npufit.pyz",
    "sweep": "sweep models/net.onnx --target cpu --workers 1 -o results",
}
# For the options that take no plain word or number.
_VALUES = {
    "--shape": "x=1,3,8,8",
    "--vendor-option": "key=2",
    "--place": "Conv=cpu",
    "--constant": "rate=8000",
    "--state": "h=h_out",
}
_parser = functools.cache(make_parser)


def parameters(function):
    """In order: name, kind, and the default as source text, or None."""
    return [
        [param.name, param.kind.name, None if param.default is param.empty else repr(param.default)]
        for param in inspect.signature(function).parameters.values()
    ]


def functions():
    public = {name: getattr(npufit, name) for name in npufit.__all__}
    return {name: member for name, member in public.items() if inspect.isfunction(member)}


def field_paths(kind, path=""):
    """The fields of a result's class and of the classes in it, as in `findings.code`.

    By path, because the classes have no public names and may be renamed.
    """
    if not dataclasses.is_dataclass(kind):
        return {found for arg in typing.get_args(kind) for found in field_paths(arg, path)}
    paths = set()
    for name, hint in _hints(kind).items():
        paths |= {path + name, *field_paths(hint, f"{path}{name}.")}
    return paths


def result_fields(function):
    return sorted(field_paths(_hints(function).get("return")))


def _hints(owner):
    from npufit.tensors.raw import Quantization

    # The results import these two for the type checker alone.
    return typing.get_type_hints(owner, localns={"Quantization": Quantization, "Sample": dict})


def members(owner):
    """Each public method's parameters, and None for an attribute."""
    names = [name for name in dir(owner) if not name.startswith("_") or name == "__enter__"]
    found = {name: getattr(owner, name) for name in names}
    return {name: parameters(m) if callable(m) else None for name, m in found.items()}


def objects():
    """The members of the objects that `load` and `load_pool` give, as far as they exist."""
    with npufit.load("onnxruntime-fp32") as model:
        found = {"loaded": members(model)}
    if hasattr(npufit, "load_pool"):
        with npufit.load("state") as model, npufit.load_pool("shapes") as pool:
            found |= {"stream": members(model.stream()), "pool": members(pool)}
    return found


def command_lines(parser=None, words=()):
    """For each command: its shortest line, and that line with each optional argument."""
    actions = (parser or _parser())._actions
    if nested := [a for a in actions if isinstance(a, argparse._SubParsersAction)]:
        for name, child in nested[0].choices.items():
            yield from command_lines(child, (*words, name))
        return
    needed = [word for a in actions if a.required for word in _spellings(a)[0]]
    yield [*words, *needed]
    for action in actions:
        if action.dest != "help":
            for extra in _spellings(action)[action.required :]:
                yield [*words, *needed, *extra]


def _spellings(action):
    if not action.option_strings:
        return [[action.dest]]
    takes = action.nargs != 0
    return [[flag, *[_VALUES.get(flag, "12")] * takes] for flag in action.option_strings]


def call_for(line):
    """The function that a command line calls, and its arguments."""
    return json.loads(json.dumps(vars(_parser().parse_args(line.split()))))


def outcome(line):
    """The exit status, and the JSON types that are found at each key's path."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main([*line.split(), "--json"])
    keys = {}
    for path, kind in _key_paths(json.loads(printed.getvalue()), ""):
        keys[path] = sorted({*keys.get(path, ()), kind} - {"NoneType"})
    return {"status": status, "keys": keys}


def _key_paths(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _key_paths(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield path + key, "number" if type(item) in (int, float) else type(item).__name__
            yield from _key_paths(item, f"{path}{key}.")


def copy_files(folder):
    """Joins the files of all releases in one folder."""
    for release in RELEASES:
        shutil.copytree(release, folder, dirs_exist_ok=True)
    return folder


def write_record(release, commands):
    """Describes the npufit that is imported, in the release's surface.json."""
    docs = "".join(path.read_text() for path in Path(npufit.__file__).parents[2].glob("docs/*.md"))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(copy_files(scratch))
        with npufit.load("onnxruntime-fp32") as model:
            input_fields = sorted(field_paths(type(model.inputs[0])))
        record = {
            "names": {"all": npufit.__all__, "input_fields": input_fields},
            "variables": {"all": sorted({*re.findall(r"NPUFIT_[A-Z_]+", docs)})},
            "functions": {name: parameters(function) for name, function in functions().items()},
            "fields": {name: result_fields(function) for name, function in functions().items()},
            **objects(),
            "lines": {line: call_for(line) for line in map(" ".join, command_lines())},
            "json": {name: outcome(line) for name, line in commands.items()},
        }
        os.chdir(release)
    sections = (f' "{name}": {{\n{_one_item_a_line(items)}\n }}' for name, items in record.items())
    Path("surface.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


def _one_item_a_line(items):
    return ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in items.items())
