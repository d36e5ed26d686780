"""We have no board, so a stand-in for libdnn in C executes the true `.bin` in hbdk-sim."""

import ctypes
import math
import subprocess
from ctypes import POINTER, c_int, c_void_p

import numpy as np
import pytest

import npufit
from npufit.backends.protocol import get_backend
from npufit.runtime.manifest import read_manifest
from npufit.vendors.horizon.contents import read_contents

from chips import STAND_INS
from graphs import make, small_net

pytestmark = [
    pytest.mark.horizon,
    pytest.mark.filterwarnings("ignore:(npufit's board support|this ran)"),
]
TYPES = {"nv12": 1, "rgb": 4, "bgr": 5, "int8": 8, "int16": 11, "float32": 13, "int32": 14}
COMPUTE = ctypes.CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_int), POINTER(c_void_p))


def aligned(tensor):
    """The BPU's rows are padded. The CPU's floats are not."""
    return (
        *tensor.shape[:-1],
        tensor.shape[-1] + -tensor.shape[-1] % 16 * (tensor.dtype != "float32"),
    )


def view(address, shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(address))


class Board:
    def __init__(self, library, binary, part):
        self.library, self._binary, self._part = library, binary, part
        self._file = file = read_contents(binary._mapper.folder)
        library.forget()
        for side, names in enumerate((file.inputs, file.outputs)):
            for name in names:
                tensor, form = file.tensors[name], file.formats.get(name, "featuremap")
                shape, padded = tensor.shape, aligned(tensor)
                size = math.prod(padded) * np.dtype(tensor.dtype).itemsize
                sizes = [(c_int * len(shape))(*each) for each in (shape, padded)]
                kind = TYPES[tensor.dtype if form == "featuremap" else form]
                library.describe(side, name.encode(), kind, len(shape), *sizes, size)
        self._callback = COMPUTE(self._compute)
        c_void_p.in_dll(library, "compute").value = ctypes.cast(self._callback, c_void_p).value

    def _compute(self, inputs, padded, outputs):
        file, ordered, arrays = self._file, self._binary._contents, []
        for name, spec in zip(ordered.inputs, self._part.inputs, strict=True):
            index, tensor = file.inputs.index(name), file.tensors[name]
            if file.formats[name] == "nv12":
                assert not padded[index]
                arrays.append(view(inputs[index], spec.shape, "uint8"))
                continue
            stored = aligned(tensor) if padded[index] else tensor.shape
            array = view(inputs[index], stored, spec.dtype)[..., : tensor.shape[-1]]
            arrays.append(array if array.shape == spec.shape else array.transpose(0, 2, 3, 1))
        for name, array in zip(ordered.outputs, self._binary.run(arrays), strict=True):
            tensor = file.tensors[name]
            memory = view(outputs[file.outputs.index(name)], aligned(tensor), tensor.dtype)
            memory[..., : tensor.shape[-1]] = array.reshape(tensor.shape)


@pytest.fixture
def board(tmp_path, monkeypatch, request):
    file = tmp_path / "libdnn.so"
    source = STAND_INS / "horizon" / "dnn_for_python.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", file, source], check=True)

    def board(bundle):
        manifest = read_manifest(bundle)
        binary = get_backend("horizon").open_binary(bundle, manifest, manifest.parts[0])
        request.addfinalizer(binary.close)
        monkeypatch.setattr("npufit.vendors.horizon.board._DEVICE", tmp_path)
        monkeypatch.setattr("npufit.vendors.horizon.libdnn._FILES", [str(file)])
        return Board(ctypes.CDLL(str(file)), binary, manifest.parts[0])

    return board


def test_two_inputs_and_integer_outputs_with_padded_rows(save, tmp_path, board):
    model = make(
        '(float[1,4,6,22] "z/1", float[1,3,6,22] a) => (float[1,5,6,22] y, float[1,5,6,22] "a:0")',
        'c = Conv(a, w) s = Add(c, "z/1") y = Conv(s, v) "a:0" = Conv(c, u)',
        w=(4, 3, 1, 1),
        v=(5, 4, 1, 1),
        u=(5, 4, 1, 1),
    )
    random = np.random.default_rng(0)
    samples = {n: random.uniform(-1, 1, (12, 1, c, 6, 22)) for n, c in (("z/1", 4), ("a", 3))}
    bundle = npufit.build(
        save(model), "x5", tmp_path / "b", inputs=samples, raw_outputs=True
    ).bundle
    feeds = {name: each[0] for name, each in samples.items()}
    simulated = npufit.run(bundle, feeds, raw=True).outputs

    chip = board(bundle)
    result = npufit.run(bundle, feeds, raw=True)
    assert (result.engine, result.outputs["y"].dtype.name) == ("board", "int32")
    for name, wanted in simulated.items():
        np.testing.assert_array_equal(result.outputs[name], wanted)
    (ctypes.c_char * 32).in_dll(chip.library, "version").value = b"1.18.4"
    verified = npufit.verify(bundle)
    assert verified.verified
    assert "runtime (1.18.4) is older than the toolkit" in verified.notices[1]

    chip.library.describe(1, b"more", TYPES["int8"], 1, *[(c_int * 1)(4)] * 2, 4)
    with pytest.raises(npufit.NpufitError, match="not the model of this bundle: its outputs"):
        npufit.load(bundle)
    assert c_int.in_dll(chip.library, "alive").value == 0


@pytest.mark.parametrize(("target", "form"), [("x3", "nv12"), ("j5", "bgr8")])
def test_frames(save, tmp_path, board, target, form):
    samples = {"x": np.random.default_rng(0).uniform(0, 1, (12, 1, 3, 8, 8))}
    options = {"inputs": samples, "input_format": form, "std": 255}
    bundle = npufit.build(save(small_net()), target, tmp_path / "b", **options).bundle
    assert '"regular"' in (bundle / "hb_mapper.yaml").read_text()
    simulated = npufit.run(bundle, feeds := {"x": samples["x"][0]}).outputs["y"]
    chip = board(bundle)
    np.testing.assert_allclose(npufit.run(bundle, feeds).outputs["y"], simulated, atol=1e-5)
    assert c_int.in_dll(chip.library, "alive").value == 0
