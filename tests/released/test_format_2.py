"""Bundles that commit dd7deea wrote still open, run, verify and export. See make_dd7deea.py."""

import json
import platform
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import npufit
from npufit.files import sha256

from c_projects import application
from decoders import by_hand, calls
from graphs import run
from tails import sample

pytestmark = pytest.mark.filterwarnings("ignore:this bundle is not compiled")
RELEASED = Path(__file__).parent / "dd7deea"
MODELS = RELEASED / "models"
# Each bundle, and a key of its manifest that it is here for.
BUNDLES = {
    "state": "state",
    "state-in-parts": "state",
    "shapes": "entries",
    "padded": "padding",
    "noise": "noise",
    "decoder": "cache",
    "windows": "chain",
    "int8": "entries",
}
FIRST_STATE = np.full((1, 32), 0.25, np.float32)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def hashes(folder):
    return {path: sha256(path) for path in folder.rglob("*") if path.is_file()}


def manifest_of(bundle):
    return json.loads((bundle / "manifest.json").read_text())


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(RELEASED / name, tmp_path / name)


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_verifies_and_is_left_as_it_is(cli, copy, name):
    before, manifest = hashes(bundle := copy(name)), manifest_of(bundle)
    assert (manifest["format_version"], bool(manifest[BUNDLES[name]])) == (2, True)
    outcome = cli("verify", bundle, "--json")
    assert (outcome.status, outcome.json["ok"]) == (0, True)
    assert hashes(bundle) == before


@pytest.mark.parametrize("name", sorted(BUNDLES.keys() - {"int8"}))
def test_wrong_weights_still_fail(copy, name):
    manifest = manifest_of(bundle := copy(name))
    files = [part["file"] for part in manifest["parts"]]
    file = max(files, key=lambda file: (bundle / file).stat().st_size)
    part = onnx.load(bundle / file)
    floats = [item for item in part.graph.initializer if item.data_type == onnx.TensorProto.FLOAT]
    weight = max(floats, key=lambda item: np.prod(item.dims))
    weight.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weight), weight.name))
    onnx.save(part, bundle / file)
    manifest["files"][file] = sha256(bundle / file)
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    assert not npufit.verify(bundle).ok


@pytest.mark.parametrize(
    ("name", "samples", "tolerance"),
    [
        ("shapes", [{"x": normal(1, 3, 8, width)} for width in (10, 4)], 1e-5),
        ("padded", [{"x": normal(1, 4, length)} for length in (3, 8, 13, 20)], 1e-5),
        ("windows", [sample(length) for length in (5, 90, 700)], 1e-5),
        ("int8", [{"x": normal(1, 3, 8, 8)}], 0.05),
    ],
)
def test_a_bundle_gives_the_originals_answers_on_new_inputs(name, samples, tolerance):
    original = MODELS / manifest_of(RELEASED / name)["source"]["file"]
    with npufit.load(RELEASED / name) as model:
        for inputs in samples:
            got, wanted = model.run(inputs)["y"], run(original, inputs)["y"]
            np.testing.assert_allclose(got, wanted, atol=tolerance, strict=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="its library is for AVX2")
def test_a_library_with_the_earlier_kernels_of_tvm_runs():
    inputs = {"x": normal(1, 3, 8, 8)}
    with npufit.load(RELEASED / "tvm") as model:
        got = model.run(inputs)["y"]
    np.testing.assert_allclose(got, run(MODELS / "mobile.onnx", inputs)["y"], atol=1e-5)
    assert npufit.verify(RELEASED / "tvm").ok


def test_a_pool_gives_the_answers_in_order():
    samples = [{"x": normal(1, 3, 8, width)} for width in (10, 4, 10)]
    with npufit.load_pool(RELEASED / "shapes", workers=2) as pool:
        results = [*pool.map(samples[:2]), pool.submit(samples[2]).result()]
    for inputs, got in zip(samples, results, strict=True):
        np.testing.assert_allclose(got["y"], run(MODELS / "wide.onnx", inputs)["y"], atol=1e-5)


@pytest.mark.parametrize("name", ["state", "state-in-parts"])
def test_a_stream_starts_from_the_stored_state_and_keeps_its_own(name):
    with npufit.load(RELEASED / name) as model:
        stream = model.stream()
        for steps in (normal(5, 1, 16), normal(2, 1, 16)):
            state = FIRST_STATE
            for x in steps:
                wanted, state = run(MODELS / "cell.onnx", {"x": x, "h": state}).values()
                np.testing.assert_allclose(stream.run({"x": x})["y"], wanted, atol=1e-5)
            stream.reset()


def test_a_decoder_takes_a_prompt_and_then_tokens():
    given = calls(MODELS / "decoder.onnx", (3, 1, 1, 2, 1))
    with npufit.load(RELEASED / "decoder") as model:
        stream = model.stream()
        for call, logits in zip(given, by_hand(MODELS / "decoder.onnx", given), strict=True):
            np.testing.assert_allclose(stream.run(call)["logits"], logits, atol=1e-4 * logits.std())


def test_a_constant_stays_pinned_and_noise_is_drawn_anew():
    x, noise = normal(2, 1, 6)
    with npufit.load(RELEASED / "noise") as model:
        np.testing.assert_allclose(model.run({"x": x, "noise": noise})["y"], 3 * x + noise, 1e-5)
        first = model.run({"x": x})["y"].copy()
        assert (first != model.run({"x": x})["y"]).all()
        with pytest.raises(npufit.NpufitError, match="gain"):
            model.run({"x": x, "gain": np.float32([2])})


@pytest.mark.parametrize("name", ["windows", "state-in-parts"])
def test_export_refuses_what_is_not_compiled(tmp_path, name):
    with pytest.raises(npufit.NpufitError, match="--no-compiler"):
        npufit.export(RELEASED / name, tmp_path / "c")


def printed_by_the_c_program():
    """What calls_of_dd7deea.c must print, from the original models."""
    x = (np.arange(240, dtype=np.float32) % 7 - 3) / 4

    def step(state):
        return run(MODELS / "cell.onnx", {"x": x[None, :16], "h": state})

    first = step(FIRST_STATE)
    steps = (first, step(first["h_out"]), first, first, step(x[None, :32]))
    lines = [{"x": x[: 24 * width].reshape(1, 3, 8, width)} for width in (4, 10)]
    tokens = [
        {
            "input_ids": np.array([[5 + position]]),
            "attention_mask": np.ones((1, position + 1), np.int64),
            "position_ids": np.array([[position]]),
        }
        for position in range(3)
    ]
    return [
        *(outputs["y"][0, 7] for outputs in steps),
        *(run(MODELS / "wide.onnx", inputs)["y"].flat[-1] for inputs in lines),
        *(logits.flat[0] for logits in by_hand(MODELS / "decoder.onnx", tokens)),
        3 * x[0] + x[1],
    ]


@pytest.mark.board("cmake")
def test_the_exports_verify_and_a_program_of_that_time_runs(tmp_path):
    """`run_raw` needs a vendor's compiled file, so the tests of Horizon's C call it."""
    models = {"state": "cell", "shapes": "wide", "decoder": "decoder", "noise": "noisy"}
    models |= {"padded": "causal", "int8": "classes"}
    projects = [npufit.export(RELEASED / name, tmp_path / name).output for name in models]
    source = Path(__file__).with_name("calls_of_dd7deea.c").read_text()
    app = application(tmp_path / "app", source, *projects)
    for name, project in zip(models.values(), projects, strict=True):
        done = app.run(project / "model", 0, program=f"build/{name}_model/{name}_model_verify")
        assert (done.returncode, "agrees (" in done.stdout) == (0, True), done.stdout + done.stderr

    done = app.run(*(project / "model" for project in projects[:4]), program="build/app")
    assert (done.returncode, "absent" in done.stderr) == (0, True), done.stderr
    printed = [float(line) for line in done.stdout.splitlines()]
    np.testing.assert_allclose(printed, printed_by_the_c_program(), atol=1e-4)
