"""Seeded damage to all that npufit parses by itself: a result or an NpufitError, nothing else."""

import json
import random
from collections import Counter

import numpy as np
import pytest

import npufit
from npufit.backends.dumps import read_files
from npufit.backends.worker import WorkerDied, WorkerError
from npufit.cli.parser import make_parser
from npufit.graph.io import load_model
from npufit.tensors.archive import read_arrays
from npufit.vendors.horizon.log import LogReader as HorizonLog
from npufit.vendors.rockchip.findings import LogReader as RknnLog

from graphs import small_net

pytestmark = pytest.mark.slow
PIECES = [
    *"'\"[](){}=,.:_-x \\\n\r\t09中²٣",
    "\x1b[",
    "9" * 5000,
    "(" * 300,
    "1e999",
    "{[]}",
    "b''",
]
RKNN_LOG = """D fuse: remove node = ['conv', "relu"], add node = ['conv#2']
E RKNN: [00:00] layer 'conv' is too large
You can add disable_rules=['fuse'] Show op fuse match nodes
Op name: conv
Network Layer Information Table
D RKNN: [00:00] 1  Conv  FLOAT16  CPU  (1,3,8,8)  0/0/0  1  Conv:conv#2
  File "a.py", line 1
ValueError: 'relu'"""
HORIZON_LOG = """2026-01-01 00:00:00,000 ERROR not support these cpu operators: Relu
n0_  BPU  id(0)  Conv
n1_  CPU  --  Relu
x_quantize CPU -- Quantize
FPS=1.0, latency = 12.5 us
Node 'y_dequantize' is removed"""
DUMP_NAMES = [
    "0003_Conv_features_shape_1_1_2_2_4_FP16.npy",
    "Conv2D.conv.1.2.3.output.0.1x16.npy",
    "conv.0.1700000000.npy",
    "features_calibrated.bin",
]
OPTIONS = {
    "--shape": "x=1x3x8x8",
    "--vendor-option": "key={'a': [1, 2.5]}",
    "--mean": "[1.5, 2, 3]",
    "--outputs": "features,y",
    "--place": "con*=cpu",
    "--colocate": "conv,relu",
    "--disable-rule": "NF101",
    "--tolerance": "0.01",
    "--opset": "13",
}


def damaged(text, count):
    dice = random.Random(text)
    for _ in range(count):
        result = text
        for _ in range(dice.randint(1, 4)):
            start = dice.randint(0, len(result))
            piece = dice.choice(["", result[dice.randint(0, len(result)) :][:20], *PIECES])
            result = result[:start] + piece + result[start + dice.choice([0, 0, 1, 5]) :]
        yield result


def some_pass(function, cases):
    """It also fails if the damage is so heavy that all cases stop at the door."""
    outcomes = Counter()
    for case in cases:
        try:
            function(case)
            outcomes["result"] += 1
        except npufit.NpufitError:
            outcomes["refusal"] += 1
        except Exception as error:
            raise AssertionError(f"{error!r} from {case!r:.2000}") from error
    assert outcomes["result"], outcomes


@pytest.mark.parametrize(("reader", "log"), [(RknnLog, RKNN_LOG), (HorizonLog, HORIZON_LOG)])
def test_logs(save, reader, log):
    graph = load_model(save(small_net())).model.graph

    def read(text):
        read = reader(graph, text, "test")
        failures = [
            read.of_failure(error, "compiler")
            for error in (WorkerError(text, ""), WorkerDied("hung"))
        ]
        assert all({*f.nodes} <= {"conv", "relu"} for f in (*read.of_build(), *failures))
        return read.counts()

    assert read(log).cpu
    some_pass(read, damaged(log, 1500))


@pytest.mark.parametrize("name", DUMP_NAMES)
def test_dump_names(tmp_path, name):
    def read(text):
        with (file := tmp_path / f"n{text[-60:]}").open("wb") as stream:
            np.save(stream, np.zeros(16, np.float32))
        try:
            assert len(read_files(tmp_path)) <= 1
        finally:
            file.unlink()

    some_pass(read, damaged(name, 400))


@pytest.mark.parametrize("option", OPTIONS)
def test_options(save, tmp_path, option):
    parser, path = make_parser(), str(save(small_net()))

    def build(text):
        words = ["build", path, "--target=rk3588", "--no-compiler", "-o", str(tmp_path / "b")]
        arguments = vars(parser.parse_args([*words, f"{option}={text}"]))
        getattr(npufit, arguments.pop("function"))(**arguments)

    some_pass(build, [OPTIONS[option], *damaged(OPTIONS[option], 60)])


@pytest.mark.parametrize("write", [np.save, np.savez, np.savez_compressed])
def test_sample_files(tmp_path, write):
    with (file := tmp_path / "in").open("wb") as stream:
        write(stream, np.zeros((2, 2)))

    def read(text):
        file.write_bytes(text.encode("latin-1", "replace"))
        read_arrays(file)

    whole = file.read_bytes().decode("latin-1")
    some_pass(read, [whole, *damaged(whole, 1000)])


def with_one_value_changed(node):
    yield from (None, -1, "text", [], [[]], {"a": 1})
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            for value in with_one_value_changed(node[key]):
                changed = node.copy()
                changed[key] = value
                yield changed


def test_manifests(save, tmp_path):
    bundle = npufit.build(save(small_net()), "cpu", tmp_path / "b").bundle

    def verify(manifest):
        (bundle / "manifest.json").write_text(json.dumps(manifest))
        npufit.verify(bundle)

    some_pass(verify, with_one_value_changed(json.loads((bundle / "manifest.json").read_text())))
