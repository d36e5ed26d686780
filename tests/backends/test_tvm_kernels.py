"""npufit's own kernels in TVM's library, against onnxruntime on the same graph."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

import npufit
from npufit.backends.tvm.kernels.chains import cut_out_chains
from npufit.backends.tvm.machine import X86, Machine, machine_for
from npufit.graph.io import load_model
from npufit.graph.simplifying.simplify import simplify
from npufit.runtime.processor import lacking

from dice import Dice
from graphs import of, run
from networks import Builder, small_face_net

slow = pytest.mark.slow
NATIVE = machine_for("cpu", quantized=True)
# The tiles of other processors, in code that runs on this one. They multiply in floats.
WIDE, NARROW = Machine({}, NATIVE.needs[:1], 16, 32), Machine({}, NATIVE.needs[:1], 4, 16)


class Layers(Builder):
    """In bytes, every number is a small multiple of a power of two, so that all sums are exact."""

    def __init__(self, seed, in_bytes, largest=64):
        super().__init__(seed=seed)
        self.dice, self.in_bytes, self.largest = Dice(seed), in_bytes, largest

    def rounded(self, x, step=1 / 16):
        if not self.in_bytes:
            return x
        scales = self.constant(step), self.constant(self.dice.number(100, 150), np.uint8)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *scales), *scales)

    def weights_of(self, shape, axis=0, largest=None):
        largest = largest or self.largest
        count = np.prod(shape) / shape[axis]
        if not self.in_bytes:
            return self.normal(shape, count**-0.5)
        steps = 2.0 ** -(self.random.integers(5, 7, shape[axis]) + round(np.log2(count) / 2))
        integers = self.constant(self.random.integers(-largest, largest + 1, shape), np.int8)
        return self.op("DequantizeLinear", integers, self.constant(steps), axis=axis)

    def numbers(self, *shape):
        return self.constant(self.random.integers(-8, 9, shape) / 8)

    def activated(self, x, *by_channel):
        exact = [
            lambda: x,
            lambda: self.op("Relu", x),
            lambda: self.op("Clip", x, self.constant(-0.5), self.constant(1)),
            lambda: self.op("Clip", x, "", self.constant(1)),
            lambda: self.op("PRelu", x, self.numbers(*by_channel)),
            lambda: self.op("LeakyRelu", x, alpha=0.25),
            lambda: self.op("Sub", self.numbers(1), self.op("Max", x, self.numbers(*by_channel))),
            lambda: self.op("Min", self.rounded(x), self.numbers(1)),
        ]
        smooth = [
            lambda: self.op("Mul", x, self.op("Sigmoid", x)),
            lambda: self.op("HardSwish", x),
            lambda: self.op("Div", self.op("HardSigmoid", x, alpha=0.3), self.constant(3)),
        ]
        return self.dice.pick(*exact, *[] if self.in_bytes else smooth)()

    def conv(self, x, before, after, largest=None, **window):
        shape = after, before // window.get("group", 1), *window.get("kernel_shape", (1, 1))
        bias = [self.numbers(after)] * self.dice.number(0, 1)
        y = self.op("Conv", self.rounded(x), self.weights_of(shape, 0, largest), *bias, **window)
        return self.activated(y, after, 1, 1)

    def window(self, most_padding=3):
        numbers = self.dice.numbers
        window = {"kernel_shape": numbers(1, 5, 2), "strides": numbers(1, 3, 2)}
        return window | {"dilations": numbers(1, 2, 2), "pads": numbers(0, most_padding, 4)}

    def block(self, x, channels):
        wide, after = self.dice.pick(5, 16, 24, 64, 70), self.dice.pick(1, 7, 32, 40)
        y = self.conv(self.conv(x, channels, wide), wide, wide, group=wide, **self.window())
        return self.conv(y, wide, after)

    def residual(self, x, channels):
        x = self.rounded(x)
        y = self.conv(x, channels, channels, group=channels, kernel_shape=[3, 3], pads=[1] * 4)
        return self.op("Add", x, self.conv(y, channels, channels))

    def dense(self, x, channels):
        # Such weights saturate a sum of pairs in 16 bits.
        largest = self.dice.pick(64, 127)
        return self.conv(x, channels, self.dice.pick(3, 24, 80), largest, **self.window())

    def pool(self, x, _):
        x, window = self.rounded(x), {"kernel_shape": [2, 4], "strides": self.dice.numbers(1, 2, 2)}
        if self.dice.number(0, 1):
            return self.op("MaxPool", x, pads=[1, 0, 0, 1], ceil_mode=1, **window)
        return self.op("AveragePool", x, pads=[1] * 4, count_include_pad=1, **window)

    def gated(self, x, channels):
        y = self.conv(x, channels, 12)
        gate = self.op("Relu", self.op("ReduceMean", y, axes=[1]))
        joined = self.op("Concat", self.op("Mul", y, gate), y, axis=1)
        return self.op("Add", self.op("GlobalAveragePool", joined), self.numbers(24, 1, 1))

    def product(self, x, channels):
        x, after = self.rounded(self.op("Transpose", x, perm=[0, 2, 3, 1])), self.dice.pick(9, 48)
        y = self.activated(self.op("MatMul", x, self.weights_of((channels, after), 1)), after)
        y = self.rounded(self.op("Reshape", y, self.constant([-1, after], np.int64)))
        return self.op("Gemm", y, self.weights_of((5, after)), self.numbers(5), transB=1)


def branches(seed, in_bytes):
    net = Layers(seed, in_bytes)
    shape = [net.dice.number(1, 2), net.dice.pick(3, 8, 20), *net.dice.numbers(14, 60, 2)]
    kinds = net.block, net.block, net.residual, net.dense, net.pool, net.gated, net.product
    outputs = [net.op("Neg", kind("x", shape[1])) for kind in kinds]
    outputs.append(net.rounded(net.block("x", shape[1])))
    net.op("Neg", "x")
    model = net.model(shape, 17)
    model.graph.output.extend(value for value in model.graph.value_info if value.name in outputs)
    return model, {"x": np.float32(net.random.integers(-64, 64, shape) / 32)}


def chains_of(path, machine=NATIVE, threads=1):
    model = load_model(path).model
    simplify(model)
    return cut_out_chains(model, machine, threads), [node.op_type for node in model.graph]


def assert_equal_in_tvm(path, feeds, folder, threads):
    result = npufit.build(path, "cpu", folder, engine="tvm", threads=threads, inputs=[feeds])
    assert result.ok, result.findings
    got = npufit.run(result.bundle, feeds).outputs
    for name, wanted in run(path, feeds).items():
        np.testing.assert_allclose(
            got[name], wanted, atol=2e-5 * np.abs(wanted).max(), err_msg=name
        )


@slow
@pytest.mark.parametrize("in_bytes", [False, True])
@pytest.mark.parametrize(
    ("seed", "machine", "threads"), [(0, NATIVE, 2), (1, WIDE, 1), (2, NARROW, 3)]
)
def test_random_layers_are_equal(save, tmp_path, monkeypatch, seed, machine, threads, in_bytes):
    monkeypatch.setattr("npufit.backends.tvm.backend.machine_for", lambda *_, **__: machine)
    model, feeds = branches(seed, in_bytes)
    assert_equal_in_tvm(save(model), feeds, tmp_path / "b", threads)


@slow
def test_the_last_channels_of_a_pixel_leave_the_next_pixel_alone(save, tmp_path):
    """With each number of channels that can be left over after whole vectors."""
    net, outputs = Layers(0, in_bytes=True), []
    for channels in range(NATIVE.lanes + 1, 2 * NATIVE.lanes):
        y = net.conv(net.conv("x", 4, channels), channels, channels, group=channels)
        outputs.append(net.op("Neg", y))
    net.op("Concat", *outputs, axis=1)
    feeds = {"x": np.float32(net.random.integers(-64, 64, (1, 4, 1, 4)) / 32)}
    assert_equal_in_tvm(save(net.model([1, 4, 1, 4], 17)), feeds, tmp_path / "b", 1)


def test_a_depthwise_conv_is_fused_with_its_neighbours(save):
    chains, operators = chains_of(save(small_face_net()))
    assert "product_depthwise_product" in [chain.kinds for chain in chains]
    assert operators == ["Transpose", "Transpose", "Reshape"]


@pytest.mark.parametrize(
    ("body", "names", "left"),
    [
        ("a = Conv(x, p) b = Conv<group = 16>(a, d) y = Mul(b, b)", ["product_depthwise"], ""),
        ("a = Conv(x, p) b = Conv<group = 16>(a, e) y = Add(a, b)", ["product", "depthwise"], ""),
        ("a = Conv(x, p) b = Tanh(a) y = Mul(a, b)", ["product"], "Mul Tanh"),
        ("a = Conv(x, p) y = Mul(a, by_column)", ["product"], "Mul"),
        ("y = Conv<group = 2>(x, g)", [], "Conv"),
        ("y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)", [], "AveragePool"),
    ],
)
def test_what_is_fused_and_what_is_left_to_tvm(save, body, names, left):
    weights = {"p": (16, 16, 1, 1), "d": (16, 1, 3, 3), "e": (16, 1, 1, 1), "g": (16, 8, 1, 1)}
    chains, operators = chains_of(save(of(body, by_column=(8,), **weights)))
    assert [chain.kinds for chain in chains] == names
    assert {*operators} - {"Transpose"} == {*left.split()}


@pytest.mark.parametrize(
    ("largest", "sums", "in_bytes"),
    [(64, "pairs", True), (127, "pairs", False), (127, "vnni", True)],
)
def test_bytes_are_multiplied_unless_their_sums_could_saturate(save, largest, sums, in_bytes):
    net = Layers(0, in_bytes=True)
    net.conv("x", 16, 16, largest)
    (chain,), _ = chains_of(save(net.model([1, 16, 8, 8], 17)), replace(NATIVE, int8=sums))
    assert (chain.stages[0].input.dtype == "uint8") == in_bytes


@slow
def test_chains_run_between_other_nodes_and_keep_a_nan(save, tmp_path):
    """With a branch, TVM imports the graph in another form."""
    body = """a = Conv(x, p) b = Relu(a)
        first = ReduceMax<keepdims = 0>(x) choice = Cast<to = 9>(first)
        d = If(choice) <then_branch = t () => (float[1, 16, 8, 8] u) { u = Tanh(b) },
            else_branch = e () => (float[1, 16, 8, 8] v) { v = Neg(b) }>
        y = Conv(d, p)"""
    path = save(of(body, p=(16, 16, 1, 1)))
    x = np.float32(np.random.default_rng(0).normal(size=(1, 16, 8, 8)))
    assert_equal_in_tvm(path, {"x": x}, tmp_path / "b", 1)
    x[0, 3, 2, 5] = np.nan
    (y,) = npufit.run(tmp_path / "b", {"x": x}).outputs.values()
    assert np.isnan(y).sum() == np.isnan(y[0, :, 2, 5]).sum() == 16


def run_alone(save, folder, machine, seed, *runners):
    """One chain from bytes, in a program of its own and in bands of three rows."""
    net = Layers(seed, in_bytes=True, largest=64 if machine.int8 == "pairs" else 127)
    net.block("x", 12)
    model, x = net.model([1, 12, 23, 19], 17), net.random.normal(0, 4, (1, 12, 23, 19))
    model.graph.output.append(onnx.helper.make_tensor_value_info(net.nodes[0].output[0], 2, None))
    wanted, stored = run(path := save(model), {"x": np.float32(x)}).values()
    script = find_spec("chain_program").origin
    subprocess.run([sys.executable, script, path, json.dumps(asdict(machine)), folder], check=True)
    if not runners:
        pytest.skip(f"it compiles, but this processor lacks {lacking(machine.needs)}")
    source = stored.transpose(0, 2, 3, 1).tobytes()
    (folder / "given").write_bytes(source + (folder / "constants").read_bytes())
    for runner in runners:
        with (folder / "given").open("rb") as given:
            got = subprocess.check_output([*runner, folder / "main"], stdin=given)
        assert np.array_equal(np.frombuffer(got, np.float32), wanted.transpose(0, 2, 3, 1).ravel())


@slow
@pytest.mark.parametrize(("seed", "machine"), [*enumerate(X86)])
def test_bands_give_the_whole_images_result(save, tmp_path, seed, machine):
    run_alone(save, tmp_path, machine, seed, *([] if lacking(machine.needs) else [[]]))


@slow
@pytest.mark.parametrize("seed", range(2))
def test_arm_with_dot_products_and_without(save, tmp_path, seed):
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Arm compiler or no qemu")
    cores = (["qemu-aarch64", "-cpu", core] for core in ("cortex-a76", "cortex-a53"))
    run_alone(save, tmp_path, machine_for("aarch64", quantized=True), seed, *cores)
