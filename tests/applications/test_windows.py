"""Bundles of models whose length depends on the data."""

import json

import numpy as np
import pytest

import npufit

from graphs import make, run
from tails import FRONT, NUMBERS, behind_counts, kernel, sample, vocoder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SEEN = [sample(length) for length in (40, 300, 170)]


def voice(noisy=True):
    """Ids and their count in, sound out. A Conv predicts the durations, and noise joins later."""
    front = FRONT.format(axis=2)
    body = f"""rows = Gather(table, ids) all = Transpose<perm = [0, 2, 1]>(rows)
        x = Slice(all, axis0, length, axis2) [durations] logs = Conv<pads = [1, 1]>(x, predict)
        long = Exp(logs) scaled = Mul(long, speed) whole = Ceil(scaled) flat = Reshape(whole, line)
        counts = Cast<to = 7>(flat) {front}
        [random] draw = {"RandomNormalLike" if noisy else "Sin"}(t0) z = Add(t0, draw)
        [first] a = Conv<pads = [2, 2]>(z, wide) b = Tanh(a)
        [up] c = ConvTranspose<strides = [4], pads = [2, 2]>(b, more) d = LeakyRelu(c)
        [final] sound = Conv<pads = [3, 3]>(d, out)"""
    return make(
        "(int64[batch,N] ids, int64[batch] length, float[1] speed) => (float[1,1,T] sound)",
        body,
        table=(20, 8),
        predict=kernel(1, 8, 3),
        line=[-1],
        wide=kernel(32, 8, 5),
        more=kernel(32, 16, 8),
        out=kernel(1, 16, 7),
        **NUMBERS,
    )


def text(count, padded=None):
    ids = np.random.default_rng(count).integers(0, 20, (1, padded or count))
    return {"ids": ids, "length": np.array([count]), "speed": np.float32([2.0])}


def fitted(path, bundle, **options):
    result = npufit.build(path, "rk3588", bundle, compiler=False, **options)
    assert result.ok, result.findings
    return result


def chain(bundle):
    links = json.loads((bundle / "manifest.json").read_text()).get("chain", [])
    return ["window" if link["windows"] else "plain" for link in links]


def assert_same(path, bundle, samples, tolerance=1e-5):
    with npufit.load(bundle) as model:
        for given in samples:
            got = model.run(given)
            for name, wanted in run(path, given).items():
                limit = tolerance * np.abs(wanted).max()
                np.testing.assert_allclose(got[name], wanted, rtol=0, atol=limit)


@pytest.mark.rknn
def test_a_voice_speaks_any_length_on_the_npu(cli, save, tmp_path):
    path, bundle = save(voice()), tmp_path / "b"
    result = npufit.build(path, "rk3588", bundle, inputs=[text(9), text(50)])
    assert result.verified
    assert result.npu_share > 0.9
    devices = {name: part.device for part in result.parts for name in part.nodes}
    assert [devices[n] for n in ("durations", "first", "up", "final")] == ["cpu", *["npu"] * 3]
    assert "durations" in (bundle / "report.html").read_text()
    npufit.build(path, "cpu", tmp_path / "cpu", inputs=[text(9)])
    with npufit.load(bundle) as model, npufit.load(tmp_path / "cpu") as original:
        noise = np.random.default_rng(0).standard_normal(model.inputs[-1].shape, np.float32)
        for count in (1, 300):
            got, wanted = (
                side.run(text(count) | {"noise": noise})["sound"] for side in (model, original)
            )
            assert np.square(got - wanted).sum() < 1e-4 * np.square(wanted).sum()
        assert not np.array_equal(*(model.run(text(5))["sound"] for _ in range(2)))
    assert cli("verify", bundle).status == 0


@pytest.mark.horizon
@pytest.mark.slow
def test_windows_are_calibrated_for_int8(save, tmp_path):
    path, bundle = save(voice(noisy=False)), tmp_path / "b"
    result = npufit.build(path, "x5", bundle, inputs=[text(n) for n in range(20, 120, 10)])
    assert (result.verified, chain(bundle)) == (True, ["plain", "window"])
    assert_same(path, bundle, [text(3), text(200)], 0.1)


def test_on_the_cpu_it_stays_one_part(save, tmp_path):
    path, bundle = save(vocoder()), tmp_path / "b"
    assert npufit.build(path, "cpu", bundle, inputs=SEEN).verified
    assert chain(bundle) == []
    assert_same(path, bundle, [sample(3), sample(900)])


@pytest.mark.parametrize(
    "options",
    [
        {"inputs": [text(n) for n in range(5, 15)]},
        {"inputs": [text(30)]},
        {"shapes": {"ids": [[1, 16], [1, 40]]}},
        {},
    ],
    ids=["many lengths", "one sample", "two shapes", "nothing"],
)
def test_one_bundle_takes_any_length(save, tmp_path, options):
    path, bundle = save(voice(noisy=False)), tmp_path / "b"
    fitted(path, bundle, **options)
    assert chain(bundle) == ["plain", "window"]
    assert_same(path, bundle, [text(1), text(23), text(400)])


def test_one_shape_pins_the_input_and_not_the_output(save, tmp_path):
    path, bundle = save(voice(noisy=False)), tmp_path / "b"
    fitted(path, bundle, shapes={"ids": [1, 200]})
    assert chain(bundle) == ["plain", "window"]
    assert_same(path, bundle, [text(2, 200), text(200)])
    with pytest.raises(npufit.NpufitError, match=r"\[1, 200\]"):
        npufit.run(bundle, text(7))


def test_the_other_commands_take_such_a_bundle(cli, save, tmp_path):
    path, bundle = save(vocoder()), tmp_path / "b"
    fitted(path, bundle, inputs=SEEN)
    np.savez(tmp_path / "in.npz", **sample(700))
    words = ["--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz"]
    assert cli("run", bundle, *words, "--dump", tmp_path / "dump").status == 0
    wanted = run(path, sample(700))["y"]
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], wanted, atol=1e-5)
    index = json.loads((tmp_path / "dump" / "index.json").read_text())
    assert {"t0", "g", "y"} <= {tensor["name"] for tensor in index["tensors"]}
    assert npufit.verify(bundle).ok
    assert npufit.bench(bundle, seconds=0.01).results[0].median_seconds


@pytest.mark.parametrize(("key", "value"), [("hop", 0), ("hop", 10**6), ("name", "other")])
def test_damaged_windows_are_refused(save, tmp_path, key, value):
    fitted(save(vocoder()), bundle := tmp_path / "b", inputs=SEEN)
    content = json.loads((bundle / "manifest.json").read_text())
    content["chain"][1]["windows"]["outputs"][0][key] = value
    (bundle / "manifest.json").write_text(json.dumps(content))
    with pytest.raises(npufit.NpufitError, match="is damaged"):
        npufit.load(bundle)


def test_placement_reaches_into_a_window_and_says_what_it_cannot_do(save, tmp_path):
    path, options = save(voice(noisy=False)), {"inputs": [text(9), text(50)]}
    result = fitted(path, tmp_path / "b", place=["final=cpu", "durations=npu"], **options)
    devices = {name: part.device for part in result.parts for name in part.nodes}
    assert (devices["up"], devices["final"]) == ("npu", "cpu")
    assert ("durations",) in [f.nodes for f in result.findings if "wished" in f.message]
    assert_same(path, tmp_path / "b", [text(200)])


def test_heavy_fixed_layers_beside_the_size_reach_the_npu_too(save, tmp_path):
    front = FRONT.format(axis=2)
    model = make(
        "(float[1,8,50] given, int64[50] counts) => (float[1,8,T] y)",
        f"""[encode] x = Conv<pads = [4, 4]>(given, w) {front}
            [decode] y = Conv<pads = [4, 4]>(t0, w)""",
        w=kernel(8, 8, 9),
        **NUMBERS,
    )
    samples = [sample(length, positions=50) for length in (60, 110, 80, 700)]
    samples = [{"given": given["x"], "counts": given["counts"]} for given in samples]
    result = fitted(path := save(model), tmp_path / "b", inputs=samples[:3])
    assert {"encode", "decode"} <= {n for p in result.parts if p.device == "npu" for n in p.nodes}
    assert_same(path, tmp_path / "b", samples[3:])


def test_the_node_in_the_way_is_named(save, tmp_path):
    body = '[halve] y = Conv<auto_pad = "SAME_UPPER", strides = [2]>(t0, w)'
    path = save(behind_counts(body, w=kernel(8, 8, 3)))
    with pytest.raises(npufit.NpufitError, match=r"--shape.*'halve' \(Conv\) is in the way"):
        fitted(path, tmp_path / "b")
    samples = [sample(length, positions=20) for length in (30, 51)]
    result = fitted(path, tmp_path / "b", inputs=samples, shapes={"counts": [20]})
    assert any("'halve' (Conv) is in the way" in notice for notice in result.notices)
