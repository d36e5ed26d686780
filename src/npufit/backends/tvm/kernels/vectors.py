"""Arithmetic on one register, as TVM expressions."""

import operator
from collections.abc import Callable
from typing import Any

from tvm.tirx.script import builder as T

from npufit.backends.tvm.kernels.epilogue import ROUNDER
from npufit.backends.tvm.machine import Machine

_BYTES = ROUNDER, ROUNDER + 255
# A polynomial that is within 2e-7 of exp(x) for |x| < 0.35, from its highest power down.
_EXP = (0.00829028357, 0.0418980983, 0.166676376, 0.499991483, 0.999999707, 1.0)


def bits_as(dtype: str, vector: Any, lanes: int | None = None) -> Any:
    return T.reinterpret(f"{dtype}x{lanes or vector.ty.dtype.lanes}", vector)


def converted(dtype: str, vector: Any) -> Any:
    return T.Cast(f"{dtype}x{vector.ty.dtype.lanes}", vector)


def at_least(x: Any, low: Any) -> Any:
    """In this order, a NaN in x is kept."""
    return T.max(low, x)


def _clip(x: Any, low: Any, high: Any) -> Any:
    return T.min(high, at_least(x, low))


def _sigmoid(x: Any) -> Any:
    """exp(-x) is 2 ** n times exp(rest). LLVM's own exp would take one lane at a time."""
    power = T.Bind(_clip(x * -1.0, -80.0, 80.0))
    rounded = T.Bind(power * 1.44269504 + ROUNDER)
    rest = T.Bind((rounded - ROUNDER) * -0.693147181 + power)
    series = _EXP[0]
    for factor in _EXP[1:]:
        series = rest * series + factor
    exp = bits_as("int32", series) + bits_as("int32", rounded) * (1 << 23)
    return 1.0 / (bits_as("float32", exp) + 1.0)


# What each step of an epilogue makes of its operands.
FORMULAS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Div": operator.truediv,
    "Max": at_least,
    "Min": lambda x, high: T.min(high, x),
    "Mul": operator.mul,
    "Sub": operator.sub,
    "Clip": _clip,
    "HardSigmoid": lambda x, alpha, beta: _clip(x * alpha + beta, 0.0, 1.0),
    "HardSwish": lambda x: x * _clip(x * (1 / 6) + 0.5, 0.0, 1.0),
    "PRelu": lambda x, slope: T.Select(x < 0.0, x * slope, x),
    "Relu": lambda x: at_least(x, 0.0),
    "Sigmoid": _sigmoid,
    "QuantizeLinear": lambda x, gain, zero: _clip(x * gain + ROUNDER + zero, *_BYTES),
    "DequantizeLinear": lambda x, zero, scale: (x - zero) * scale,
    "small slope": lambda x, slope: at_least(x, x * slope),
    "scaled sums": lambda sums, gain, bias: converted("float32", sums) * gain + bias,
}


def add_products(sums: Any, inputs: Any, weights: Any, machine: Machine) -> Any:
    """To an int32 lane, it adds the products of four uint8 inputs and four int8 weights."""
    if sums.ty.dtype == f"float32x{machine.lanes}":
        return inputs * weights + sums
    lanes, bits = machine.lanes, 32 * machine.lanes
    inputs, weights = (bits_as("int8", words, 4 * lanes) for words in (inputs, weights))

    def instruction(name: str, *operands: Any, dtype: str = f"int32x{lanes}") -> Any:
        return T.call_llvm_pure_intrin(dtype, f"llvm.{name}", *operands)

    if machine.int8 == "vnni":
        return instruction(f"x86.avx512.vpdpbusd.{bits}", sums, inputs, weights)
    if machine.int8 == "pairs":
        multiply, add = {
            256: ("x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
            512: ("x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
        }[bits]
        pairs = instruction(multiply, inputs, weights, dtype=f"int16x{2 * lanes}")
        return sums + instruction(add, pairs, T.Broadcast(T.int16(1), 2 * lanes))
    # Arm multiplies signed by signed, so the input is lowered by 128, and the sums start higher.
    inputs = inputs ^ T.Broadcast(T.int8(-128), 4 * lanes)
    if machine.int8 == "dot":
        return instruction("aarch64.neon.sdot", sums, inputs, weights)
    products = T.Bind(converted("int16", inputs) * converted("int16", weights))
    halves = (T.Shuffle([products], [*range(start, start + 8)]) for start in (0, 8))
    pairs = (instruction("aarch64.neon.saddlp", half) for half in halves)
    return sums + instruction("aarch64.neon.addp", *pairs)
