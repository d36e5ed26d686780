"""Recurrent, sampling, quantized and signal operators."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from npufit.probing.case import Case, Data, Family, both, case, weights


def families() -> Iterator[Family]:
    for name, gates in (("GRU", 3), ("LSTM", 4), ("RNN", 1)):
        plain = _recurrent(
            name, gates, "forward", **{"linear_before_reset": 1} if name == "GRU" else {}
        )
        patterns = {
            "no_bias": replace(plain, operands=plain.operands[:3]),
            "explicit_layout": replace(plain, attributes=plain.attributes | {"layout": 0}),
            "last_state_only": replace(plain, outputs=2, tail=("y = Tanh(x)", {})),
        }
        ways = [_recurrent(name, gates, direction) for direction in ("reverse", "bidirectional")]
        more = [replace(way, attributes=plain.attributes | way.attributes) for way in ways]
        first = [plain, _recurrent(name, gates)] if name == "GRU" else [plain]
        yield Family(first, more, ("direction", "linear_before_reset"), patterns=patterns)
    yield from (Family(both(case)) for case in _images())
    yield from (Family([replace(case, between=False)]) for case in _rest())


def _recurrent(name: str, gates: int, direction: str = "forward", **more: int) -> Case:
    ways, rows = 1 + (direction == "bidirectional"), 16 * gates
    constants = weights(ways, rows, 16), weights(ways, rows, 16), weights(ways, 2 * rows)
    made = case(name, Data((8, 1, 16)), *constants, hidden_size=16, direction=direction, **more)
    return replace(made, between=False)


def _images() -> Iterator[Case]:
    yield case("GridSample", Data(), Data((1, 8, 8, 2), within=(-1, 1)))
    yield case("RoiAlign", Data(), np.array([[1, 1, 9, 9]], np.float32), [0])
    yield case("MaxRoiPool", Data(), np.array([[0, 1, 1, 9, 9]], np.float32), pooled_shape=[2, 2])
    yield case("DeformConv", Data(), weights(16, 16, 1, 1), Data((1, 2, 16, 16)))
    yield case("CenterCropPad", Data(), [1, 16, 8, 8])
    yield case("Col2Im", Data((1, 16, 64)), [16, 16], [2, 2], strides=[2, 2])
    places = np.arange(1024).reshape(1, 16, 8, 8) * 4
    yield case("MaxUnpool", Data((1, 16, 8, 8)), places, kernel_shape=[2, 2], strides=[2, 2])
    yield case("Det", Data((1, 16, 2, 2)))


def _rest() -> Iterator[Case]:
    def bytes_of(*shape: int) -> Data:
        return Data(shape, "int8", (-9, 9))

    zero, small = np.array(0, np.int8), np.ones((16, 16), np.int8)
    yield case("QuantizeLinear", Data(), 0.05, zero)
    yield case("DequantizeLinear", bytes_of(1, 16, 8, 8), 0.05, zero)
    yield replace(case("DynamicQuantizeLinear", Data()), outputs=3)
    yield case("MatMulInteger", bytes_of(16, 16), small)
    yield case("ConvInteger", bytes_of(1, 16, 8, 8), small[..., None, None])
    for name, shape, fixed in (
        ("QLinearMatMul", (16, 16), small),
        ("QLinearConv", (1, 16, 8, 8), small[..., None, None]),
    ):
        yield case(name, bytes_of(*shape), 0.1, zero, fixed, 0.1, zero, 0.1, zero)
    labels = Data((16,), "int64", (0, 16))
    yield case("OneHot", labels, np.array(16), np.array([0, 1], np.float32))
    yield case("NegativeLogLikelihoodLoss", Data((16, 16)), labels, reduction="none")
    yield case("SoftmaxCrossEntropyLoss", Data((16, 16)), labels, reduction="none")
    yield case("ReverseSequence", Data((8, 2, 16)), [8, 5])
    yield case("EyeLike", Data((16, 16)))
    yield case("DFT", Data((1, 16, 1)), axis=1)
    yield case("STFT", Data((1, 64, 1)), np.array(8), np.ones(16, np.float32))
