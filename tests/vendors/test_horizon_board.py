"""We have no board, so a stand-in for libdnn in C executes the true `.bin` in hbdk-sim."""

import ctypes
import json
from contextlib import closing

import numpy as np
import pytest

import npufit
from npufit.backends.worker import Worker, WorkerDied
from npufit.vendors.horizon.mapper import JOB_SCRIPT

from c_projects import ON_BOARD
from chips import build_library
from graphs import small_net, two_heads

pytestmark = [
    pytest.mark.horizon,
    pytest.mark.filterwarnings("ignore:(npufit's board support|this ran)"),
]


@pytest.fixture
def board(tmp_path, monkeypatch, chip):
    """Makes this process the board. Returns the count of what is not released."""

    def board(*defines):
        sdk = build_library("dnn", tmp_path / f"sdk{len(defines)}", defines=defines)
        file = sdk / "lib" / "libdnn.so"
        monkeypatch.setattr("npufit.vendors.horizon.board._DEVICE", tmp_path)
        monkeypatch.setattr("npufit.vendors.horizon.libdnn._FILES", [str(file)])
        return ctypes.c_int.in_dll(ctypes.CDLL(str(file)), "chip_alive")

    return board


def test_two_inputs_and_integer_outputs_with_padded_rows(save, tmp_path, board, chip, monkeypatch):
    model, samples = two_heads()
    bundle = npufit.build(
        save(model), "x5", tmp_path / "b", inputs=samples, raw_outputs=True
    ).bundle
    feeds = {name: sample[0] for name, sample in samples.items()}
    simulated = npufit.run(bundle, feeds, raw=True).outputs

    layout = json.loads((bundle / "manifest.json").read_text())["parts"][0]["output_layouts"]["a:0"]
    assert (layout["name"], layout["dtype"], layout["strides"]) == (
        "a_0",
        "int32",
        [960, 192, 32, 1],
    )
    assert np.shape(layout["scale"]) == (1, 5, 1, 1)
    text = (bundle / "manifest.json").read_text()
    (bundle / "manifest.json").write_text(text.replace('"size_bytes": 3840', '"size_bytes": 2640'))
    with pytest.raises(npufit.NpufitError, match="another layout than in the manifest"):
        npufit.verify(bundle)
    (bundle / "manifest.json").write_text(text)

    for defines in (["WITHOUT_STRIDES"], []):
        alive = board(*defines)
        result = npufit.run(bundle, feeds, raw=True)
        assert (result.engine, result.outputs["y"].dtype.name) == ("board", "int32")
        for name, wanted in simulated.items():
            np.testing.assert_array_equal(result.outputs[name], wanted)
    monkeypatch.setenv("STAND_IN_VERSION", "1.18.4")
    verified = npufit.verify(bundle)
    assert verified.verified
    assert "runtime (1.18.4) is older than the toolkit" in verified.notices[1]

    for tensors in chip._tensors.values():
        tensors.append(tensors[-1])
    with pytest.raises(npufit.NpufitError, match="not the model of this bundle: its outputs"):
        npufit.load(bundle)
    assert alive.value == 0


@pytest.mark.parametrize(("target", "form"), [("x3", "nv12"), ("j5", "bgr8")])
def test_frames(save, tmp_path, board, target, form):
    # In stronger noise, NV12's shared colours leave RGB's range, which the chip does not clip.
    samples = {"x": np.random.default_rng(0).uniform(0.25, 0.75, (12, 1, 3, 8, 8))}
    options = {"inputs": samples, "input_format": form, "std": 255}
    bundle = npufit.build(save(small_net()), target, tmp_path / "b", **options).bundle
    assert '"regular"' in (bundle / "hb_mapper.yaml").read_text()
    simulated = npufit.run(bundle, feeds := {"x": samples["x"][0]}).outputs["y"]
    alive = board()
    np.testing.assert_allclose(npufit.run(bundle, feeds).outputs["y"], simulated, atol=1e-5)
    assert alive.value == 0


@pytest.mark.board
def test_the_job_runs_in_the_python_of_an_older_toolchain(tmp_path):
    """The RDK X3's has Python 3.8. We do not have that toolchain, so its modules are empty."""
    script = tmp_path / "job.py"
    script.write_text(
        "import runpy, sys\nfrom unittest.mock import Mock\n"
        "own = '', '.hb_mapper', '.hb_model_modifier', '.hbdtort.runtime_pb2'\n"
        "names = 'hbdk', 'hbdk.config', *('horizon_tc_ui' + name for name in own)\n"
        "sys.modules.update(dict.fromkeys(names, Mock()))\n"
        f"JOB = runpy.run_path({str(JOB_SCRIPT)!r})['JOB']\n"
    )
    with closing(Worker(ON_BOARD / "bin" / "python3.8", script)) as worker:
        worker.call("program", words=["touch", "made"], seconds=5)
        assert (worker.folder / "made").exists()
        with pytest.raises(WorkerDied, match="SIGKILL"):
            worker.call("program", words=["sh", "-c", "kill -9 $PPID"], seconds=5)
