"""Operators that work value by value."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from npufit.probing.case import IMAGE, Data, Family, Operand, alone, both, case, weights

_ANY_VALUES = (
    "Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor HardSigmoid HardSwish IsInf IsNaN "
    "LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tanh "
    "ThresholdedRelu"
)
_DOMAINS = {
    (0.5, 3.0): "Log Reciprocal Sqrt",
    (-0.9, 0.9): "Acos Asin Atanh Tan",
    (1.5, 4.0): "Acosh",
}
_ARITHMETIC = "Add Div Max Mean Min Mul Sub Sum Equal Greater GreaterOrEqual Less LessOrEqual"
_SEQUENCE, _BATCH, _VOLUME = (1, 32, 16), (3, 16, 8, 8), (1, 4, 4, 8, 16)
_POSITIVE = (0.5, 3.0)


def families() -> Iterator[Family]:
    domains = {name: within for within, names in _DOMAINS.items() for name in names.split()}
    for name in (*_ANY_VALUES.split(), *domains):
        more = [alone(case(name, Data(_SEQUENCE, within=domains.get(name))))]
        plain = case(name, Data(within=domains.get(name)))
        patterns = {"log_of_conv": plain} if name == "Log" else {}
        yield Family(both(plain), more, ("rank", "place"), patterns=patterns)
    yield Family([replace(made, opset=20) for made in both(case("Gelu", Data()))])
    yield Family(both(case("Clip", Data(), -0.5, 1.0)), [case("Clip", Data(), 0.25)], ("operands",))
    yield from map(_binary, _ARITHMETIC.split())
    yield Family(both(case("Mod", Data(within=_POSITIVE), 4.0, fmod=1)))
    positive = Data(within=_POSITIVE)
    powers = [case("Pow", positive, power) for power in (0.5, 1.5, 3.0, 4.0, -1.0, -0.5, 0.3, 5.0)]
    powers.append(case("Pow", positive, Data(within=(0.5, 1.5))))
    yield Family([*both(case("Pow", positive, 2.0)), *powers], measures=("exponent",))
    slopes = [case("PRelu", Data(), weights(*shape)) for shape in ((1,), (16, 16, 16), (16,))]
    yield Family(both(case("PRelu", Data(), weights(16, 1, 1))), slopes, ("operands",))
    flags, numbers = Data(dtype="bool"), Data(dtype="int32", within=(0, 9))
    yield Family([case("Not", flags)])
    yield from (Family([case(name, flags, flags)]) for name in ("And", "Or", "Xor"))
    yield Family([case("BitwiseNot", numbers)])
    yield from (Family([case(f"Bitwise{name}", numbers, numbers)]) for name in ("And", "Or", "Xor"))
    unsigned = Data(dtype="uint32", within=(0, 9))
    yield Family([case("BitShift", unsigned, unsigned, direction="LEFT")])
    mask = weights(*IMAGE) > 0
    choices: list[tuple[Operand, ...]] = [
        (mask, Data(), Data()),
        (flags, Data(), 0.0),
        (flags, 1.0, 0.0),
        (mask, Data(), 0.0),
    ]
    yield Family(
        [*both(case("Where", flags, Data(), Data())), *(case("Where", *c) for c in choices)],
        measures=("operands", "type"),
    )
    sources = [Data(dtype=dtype, within=(0, 2)) for dtype in ("bool", "int32", "int64")]
    casts = [case("Cast", source, to=1) for source in sources]
    casts += [case("Cast", Data(within=(0, 9)), to=to) for to in (6, 7, 9, 10)]
    yield Family(casts, measures=("type", "cast_to"))


def _binary(name: str) -> Family:
    def data(shape: tuple[int, ...]) -> Data:
        return Data(shape, within=_POSITIVE)

    def fixed(*shape: int) -> np.ndarray:
        return np.abs(weights(*shape)) + np.float32(0.5)

    x = data(IMAGE)
    seconds: list[Operand] = [
        fixed(*IMAGE),
        fixed(16, 1, 1),
        data((1, 16, 1, 1)),
        data((1, 1, 16, 16)),
    ]
    more = [case(name, x, second) for second in seconds]
    more += [case(name, first, x) for first in (1.5, fixed(*IMAGE))]
    more += [alone(case(name, data(shape), data(shape))) for shape in (_SEQUENCE, _BATCH, _VOLUME)]
    if name not in ("Mean", "Sum"):
        more.append(case(name, *[Data(dtype="int64", within=(1, 9))] * 2))
    first = [*both(case(name, x, x)), case(name, x, 1.5)]
    return Family(first, more, ("type", "operands", "rank", "batch", "place"))
