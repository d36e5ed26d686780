import numpy as np
import onnx

import npufit

from graphs import of, run, uniform_inputs

NORM = "[square] s = Mul(x, x) m = ReduceMean(s, a) n = Add(m, e) r = Sqrt(n) y = Div(x, r)"


def test_the_finding_is_at_the_first_tensor_out_of_range(save):
    model = of(NORM, a=[1], e=1e-5)
    result = npufit.check(save(model), "rk3588", inputs=uniform_inputs(model, -900, 900))
    assert [(f.verdict, f.nodes) for f in result.findings] == [("risk", ("square",))]
    assert "NF589" in result.findings[0].fix
    assert result.ok


def test_an_overflow_is_seen_through_large_weights(save):
    model = of("[product] y = MatMul(x, w)", (1, 256), w=np.full((256, 256), 300, np.float32))
    result = npufit.check(save(model), "rk3588", inputs=np.ones((1, 256), np.float32))
    assert [(f.verdict, f.nodes) for f in result.findings] == [("risk", ("product",))]


def test_values_in_range_and_int8_are_no_risk(save):
    model = of("y = Mul(x, x)")
    small, large = uniform_inputs(model, -255, 255), uniform_inputs(model, -257, 257)
    assert npufit.check(save(model), "rk3588", inputs=small).findings == ()
    assert npufit.check(save(model), "rk3588", inputs=large).findings[0].verdict == "risk"
    assert npufit.check(save(model), "rk3588", inputs=large, precision="int8").findings == ()


def test_the_fixed_form_stays_in_range_on_data_twice_as_large(fix, save):
    model = of(NORM, a=[1], e=1e-5)
    _, result = fix(model, inputs=uniform_inputs(model, -900, 900))
    assert result.findings == ()
    tapped = onnx.load(result.output)
    tapped.graph.output.extend(
        onnx.ValueInfoProto(name=node.output[0]) for node in tapped.graph.node[:-1]
    )
    tensors = run(save(tapped), uniform_inputs(model, -1790, 1790))
    assert max(np.abs(array).max() for array in tensors.values()) <= 65504


def test_an_attention_mask_is_no_overflow(save):
    mask = np.triu(np.full((8, 8), np.finfo(np.float32).min), 1)
    model = of("s = Add(x, m) y = Softmax(s)", m=mask)
    assert npufit.check(save(model), "rk3588", inputs=uniform_inputs(model)).findings == ()


def test_no_rule_hides_an_overflow_that_it_does_not_fix(fix):
    model = of("y = Pow(x, three)", three=3.0)
    _, result = fix(model, inputs=uniform_inputs(model, -50, 50))
    assert (result.rewrites, {f.code for f in result.findings}) == ((), {"NF160", "NF192"})


def test_a_power_of_two_is_rescaled(fix):
    model = of(NORM.replace("Mul(x, x)", "Pow(x, two)"), a=[1], e=1e-5, two=2.0)
    _, result = fix(model, inputs=uniform_inputs(model, -900, 900))
    assert ([rewrite.code for rewrite in result.rewrites], result.findings) == (["NF589"], ())
