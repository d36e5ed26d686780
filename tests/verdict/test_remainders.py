"""A remainder jumps where its input passes a multiple of the divisor."""

import numpy as np
import pytest

import npufit

from graphs import of


def remainder(divisor=0.7, rounding="r = Identity(a)"):
    body = f"a = Conv(x, w) {rounding} m = Mod<fmod = 1>(r, k) y = Conv(m, w)"
    return of(body, (1, 16, 16, 16), w=(16, 16, 1, 1), k=divisor)


@pytest.mark.parametrize(("divisor", "agrees"), [(0.7, True), (0.72, False)])
def test_a_rounded_remainder_may_wrap_and_another_divisor_differs(save, divisor, agrees):
    copy = remainder(divisor, "h = Cast<to = 10>(a) r = Cast<to = 1>(h)")
    x = np.random.default_rng(0).standard_normal((4, 1, 16, 16, 16), np.float32)
    result = npufit.diff(save(remainder()), save(copy), precision="fp16", inputs={"x": x})
    assert result.ok == agrees
