"""The shipped .bin, executed on a PC."""

import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import npufit
from npufit.files import sha256
from npufit.runtime.manifest import read_manifest
from npufit.vendors.horizon.backend import BACKEND

from graphs import make, normal_inputs, of, run, small_net

pytestmark = [pytest.mark.horizon, pytest.mark.filterwarnings("ignore:this ran")]


@pytest.fixture
def build(save):
    def build(model, target="x5", **options):
        path = save(model)
        options.setdefault("inputs", [normal_inputs(path, seed) for seed in range(2)])
        return path, npufit.build(path, target, path.with_suffix(""), **options).bundle

    return build


def answers(bundle, feeds, opening=BACKEND.open_binary):
    """The manifest is given the file's hash, which would otherwise stop a foreign one first."""
    manifest = read_manifest(bundle)
    (part,) = manifest.parts
    manifest = replace(manifest, files=manifest.files | {part.file: sha256(bundle / part.file)})
    with closing(opening(bundle, manifest, part)) as executor:
        assert executor.ran == ("binary" if opening == BACKEND.open_binary else "simulator")
        return executor.run([feeds[spec.name] for spec in part.inputs])


def with_a_cpu_node(seed=0, divisor=100.0):
    """A cube's shape does not tell its layout. The compiler reorders these inputs."""
    return make(
        "(float[1,8] z, float[1,8,8,8] x) => (float[1,8,8,8] y, float[1,8,8,8] s)",
        """a = Conv(x, w) r = Reshape(z, planes) s = Add(a, r)
           m = Mod<fmod = 1>(s, k) y = Conv(m, v)""",
        seed=seed,
        w=(8, 8, 1, 1),
        v=(8, 8, 1, 1),
        k=divisor,
        planes=[1, 8, 1, 1],
    )


@pytest.mark.parametrize("target", ["j5", "x5", "x3"])
def test_the_binary_alone_gives_the_answers(build, target):
    path, bundle = build(with_a_cpu_node(), target)
    feeds = normal_inputs(path, 0)
    simulated = answers(bundle, feeds, BACKEND.simulate)
    shutil.rmtree(bundle / "sim")
    pairs = zip(simulated, run(path, feeds).values(), strict=True)
    for got, (exact, wanted) in zip(answers(bundle, feeds), pairs, strict=True):
        np.testing.assert_array_equal(got, exact)
        np.testing.assert_allclose(got, wanted, atol=0.05 * np.abs(wanted).max())


@pytest.mark.parametrize(("target", "form"), [("x5", "nv12"), ("x5", "bgr8"), ("x3", "rgb8")])
def test_frames_and_integer_outputs(build, target, form):
    model = of("y = Conv(x, w)", (1, 3, 6, 10), w=(5, 3, 3, 3))
    random = np.random.default_rng(0)
    options = {"inputs": {"x": random.random((1, 3, 6, 10), "f")}, "std": 255}
    _, bundle = build(model, target, input_format=form, raw_outputs=True, **options)
    feeds = {"x": random.integers(0, 256, read_manifest(bundle).parts[0].inputs[0].shape, "u1")}
    (got,), (wanted,) = answers(bundle, feeds), answers(bundle, feeds, BACKEND.simulate)
    np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_binary_of_the_same_shapes_gives_its_own_answers(build):
    path, bundle = build(with_a_cpu_node())
    feeds = normal_inputs(path, 0)
    own = answers(bundle, feeds)[0]
    _, other = build(with_a_cpu_node(seed=1))
    # The divisor is a constant of a CPU node, stored as it is.
    hundred, one = np.float32(100).tobytes(), np.float32(1).tobytes()
    shipped = (bundle / "model.bin").read_bytes()
    for content in ((other / "model.bin").read_bytes(), shipped.replace(hundred, one)):
        (bundle / "model.bin").write_bytes(content)
        assert np.abs(answers(bundle, feeds)[0] - own).max() > 0.3 * np.abs(own).max()


def test_a_foreign_or_damaged_binary_is_an_error(build):
    path, bundle = build(small_net())
    shipped = (bundle / "model.bin").read_bytes()
    others = {
        "for the BPU bayes, not bayes-e": build(small_net(), "j5"),
        r"its input 'x' is float32 \[2, 3, 8, 8\]": build(small_net(batch=2)),
    }
    cases = [(message, (f / "model.bin").read_bytes()) for message, (_, f) in others.items()]
    cases += [("is damaged", data) for data in (b"", shipped[:1000], shipped[:-1])]
    for message, content in cases:
        (bundle / "model.bin").write_bytes(content)
        with pytest.raises(npufit.NpufitError, match=message):
            answers(bundle, normal_inputs(path))


def test_integer_outputs_with_other_scales_are_an_error(build):
    """Twice the weights give the same integers."""
    weights = np.random.default_rng(0).standard_normal((4, 16, 1, 1), "f")
    (path, bundle), (_, other) = (
        build(of("y = Conv(x, w)", w=gain * weights), raw_outputs=True) for gain in (1, 2)
    )
    shutil.copy(other / "model.bin", bundle)
    with pytest.raises(npufit.NpufitError, match="other scales"):
        answers(bundle, normal_inputs(path))


@pytest.mark.parametrize("body", ["y = Conv(t, w)", "m = Mod<fmod = 1>(t, k) y = Conv(m, w)"])
def test_an_nhwc_input_keeps_its_layout_on_x3(build, body):
    """Left alone, the compiler makes a .bin that takes NCHW."""
    body = f"t = Transpose<perm = [0, 3, 1, 2]>(x) {body}"
    path, bundle = build(of(body, (1, 8, 8, 8), w=(8, 8, 1, 1), k=100.0), "x3")
    assert 'input_layout_rt: "NHWC"' in (bundle / "hb_mapper.yaml").read_text()
    feeds = normal_inputs(path, 0)
    np.testing.assert_array_equal(answers(bundle, feeds), answers(bundle, feeds, BACKEND.simulate))
    manifest = read_manifest(bundle)
    with closing(BACKEND.open_binary(bundle, manifest, manifest.parts[0])) as binary:
        assert not any("transpose it" in notice for notice in binary.notices)


def test_an_input_that_both_the_bpu_and_the_cpu_read_on_x3(build):
    """With four axes, the compiler transposes it for one of them alone."""
    model = of("q = MatMul(x, w) m = Mod<fmod = 1>(x, k) y = Add(q, m)", w=(8, 8), k=100.0)
    path, bundle = build(model, "x3")
    feeds = {"x": normal_inputs(path, 0)["x"][None]}
    np.testing.assert_array_equal(answers(bundle, feeds), answers(bundle, feeds, BACKEND.simulate))


def test_an_output_that_the_compiler_merges_into_the_input_on_x3(save, tmp_path):
    """Its .bin would name an output that nothing makes."""
    signature = "(float[1,8,8,8] x) => (float[1,8,8,8] t, float[1,8,8,8] y)"
    body = "t = Transpose<perm = [0, 3, 1, 2]>(x) y = Conv(t, w)"
    path = save(make(signature, body, w=(8, 8, 1, 1)))
    built = npufit.build(path, "x3", tmp_path / "b", inputs=normal_inputs(path))
    (finding,) = built.findings
    assert (finding.verdict, finding.nodes, built.verified) == ("cpu", ("t",), True)
    got = npufit.run(built.bundle, feeds := normal_inputs(path)).outputs["t"]
    np.testing.assert_array_equal(got, feeds["x"].transpose(0, 3, 1, 2))
