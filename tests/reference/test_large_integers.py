"""Seeded samples show integers that were rounded as floats."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import npufit
from npufit.reference.large_integers import large_settings

from graphs import make


def typed(model):
    return ir.from_proto(onnx.shape_inference.infer_shapes(model))


def counting(last, dtype, first="a = Identity(ids)"):
    signature = f"(int64[1,4] ids) => ({dtype}[1,4] y)"
    return make(signature, f"{first} {last}", k=np.array(5001), table=(9000,))


@pytest.mark.parametrize(
    ("last", "dtype"), [("y = Max(a, k)", "int64"), ("y = Equal(a, k)", "bool")]
)
def test_a_copy_that_rounds_them_differs(save, last, dtype):
    path = save(counting(last, dtype))
    rounding = "h = Cast<to = 10>(ids) a = Cast<to = 7>(h)"
    assert npufit.diff(path, save(counting(last, dtype))).ok
    assert not npufit.diff(path, save(counting(last, dtype, rounding))).ok


@pytest.mark.parametrize("other_use", ["Gather(table, a)", "Cast<to = 1>(a)"])
def test_an_index_or_a_real_number_gets_none(other_use):
    model = typed(counting(f"y = Add(a, k) z = {other_use}", "int64"))
    assert large_settings(model.graph, {"ids": np.ones((1, 4), np.int64)}) == []
    plain = typed(counting("y = Add(a, k)", "int64"))
    assert large_settings(plain.graph, {"ids": np.ones((1, 4), np.int64)})
