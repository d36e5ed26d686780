"""The C that writes a model's input, and that converts tensors, against Python, byte for byte."""

import struct
import subprocess

import numpy as np
import pytest

from npufit.exporting.parts import C_FOLDER
from npufit.tensors.camera import Camera
from npufit.tensors.frames import FORMATS, Frame
from npufit.tensors.raw import Quantization
from npufit.tensors.resizing import MODES, Resize

pytestmark = pytest.mark.board("cc")
TYPES = {"float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "float16": 10}

DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include "canvas.h"

static double real(void) {
    double value;
    if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
    return value;
}
static int whole(void) { return (int)real(); }
static void *bytes(size_t size) {
    void *data = malloc(size);
    if (fread(data, 1, size, stdin) != size) exit(1);
    return data;
}

static void paint(void) {
    static const npufit_program none;
    npufit_session *session;
    npufit_camera c;
    npufit_frame f = {0};
    npufit_canvas canvas = {0};
    int64_t shape[4];
    c.height = whole(), c.width = whole(), c.channels = whole(), c.format = whole();
    for (int i = 0; i < 3; i++) c.axes[i] = whole(), c.mean[i] = real(), c.std[i] = real();
    c.resize = whole(), c.antialias = whole(), c.fill = whole(), c.centred = whole();
    c.share = real();
    for (int i = 0; i < 4; i++) shape[i] = whole();
    npufit_type type = whole();
    f.format = whole(), f.height = whole(), f.width = whole(), f.stride = whole();
    f.data = bytes(whole());
    if (f.format >= NPUFIT_NV12) f.chroma = f.data + f.stride * f.height;
    size_t size = npufit_count(4, shape) * npufit_type_size(type);
    npufit_array input = npufit_dense(type, malloc(size), 4, shape);
    npufit_open(&session, &none, "", NULL, NULL);
    npufit_canvas_open(&canvas, session, &c, input);
    npufit_placement place = npufit_place(&c, f.width, f.height);
    npufit_paint(&canvas, &f, &place);
    fwrite(input.data, 1, size, stdout);
    npufit_close(session);
    free(input.data), free((void *)f.data);
}

static void convert(void) {
    npufit_array sides[2];
    int64_t count = whole();
    for (npufit_array *a = sides; a < sides + 2; a++)
        a->type = whole(), a->scale = real(), a->zero_point = whole(), a->strides[0] = 1;
    size_t size = count * npufit_type_size(sides[1].type);
    sides[0].data = bytes(count * npufit_type_size(sides[0].type));
    sides[1].data = malloc(size);
    npufit_copy(&sides[1], &sides[0], 1, &count);
    fwrite(sides[1].data, 1, size, stdout);
    putchar(npufit_is_finite(&(npufit_tensor){"", sides[1].type, 1, {count}, sides[1].data}));
    free(sides[0].data), free(sides[1].data);
}

int main(void) {
    for (;;) (whole() ? paint : convert)();
}
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder, pictures = tmp_path_factory.mktemp("driver"), C_FOLDER / "predicting"
    (folder / "driver.c").write_text(DRIVER)
    sources = [pictures / f"{name}.c" for name in ("canvas", "colour", "resample")]
    sources += [C_FOLDER / f"{name}.c" for name in ("engine", "open", "tensor")]
    options = ["-std=c99", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    words = ["cc", *options, "-I", C_FOLDER, "-I", pictures, "driver.c", *sources, "-lm"]
    subprocess.run(words, cwd=folder, check=True)

    def driver(request):
        done = subprocess.run([folder / "a.out"], input=request, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    return driver


def packed(*numbers):
    return struct.pack(f"{len(numbers)}d", *numbers)


def random_camera(random):
    format_ = random.choice([None, None, None, "rgb8", "bgr8", "nv12"])
    channels = 3 if format_ else int(random.choice([1, 3, 3]))
    size = (random.integers(2, 20, 2) * 2 + random.integers(2, size=2) * (not format_)).tolist()
    shape = (1, channels, *size) if random.integers(2) else (1, *size, channels)
    mean, std = (tuple(random.uniform(1, 200, channels)) for _ in range(2))
    mode, (antialias, centred) = random.choice(MODES), random.integers(2, size=2)
    share = random.choice([1, 0.875, 0.3])
    resize = Resize(mode, bool(antialias), int(random.integers(256)), bool(centred), share)
    return Camera("x", shape, mean, std, random.choice(["rgb", "bgr"]), format_, resize=resize)


def paint_request(camera, wanted):
    own = camera.format or ("gray8" if len(camera.mean) == 1 else f"{camera.channel_order}8")
    axes = (2, 3, 1) if camera.channels_first and not camera.format else (1, 2, 3)
    mean, std = ([0], [1]) if camera.format else (camera.mean, camera.std)
    mode, *resize = vars(camera.resize).values()
    return packed(
        *(1, *camera.size, len(camera.mean), FORMATS.index(own)),
        *np.stack([axes, np.resize(mean, 3), np.resize(std, 3)], 1).flat,
        *(MODES.index(mode), *resize, *(*wanted.shape, 1)[:4], TYPES[wanted.dtype.name]),
    )


def test_any_frame_gives_the_input_that_python_gives(driver):
    random, cases, request = np.random.default_rng(0), [], b""
    for _ in range(600):
        camera, format_ = random_camera(random), random.choice(FORMATS)
        sides = [1, 2, 3, *camera.size, *random.integers(4, 90, 4), 701]
        size = camera.size if random.random() < 0.1 else random.choice(sides, 2, replace=False)
        nv12, depth = format_.startswith("nv12"), 3 if format_ in ("rgb8", "bgr8") else 1
        height, width = (int(side + side % 2 * nv12) for side in size)
        stride = width * depth + int(random.choice([0, 5]))
        data = random.bytes(stride * (height * 3 // 2 if nv12 else height))
        wanted = camera.input_for(Frame.of(data, format_, width, height, stride))
        request += paint_request(camera, wanted)
        request += packed(FORMATS.index(format_), height, width, stride, len(data)) + data
        cases.append((camera, format_, size, wanted))
    answer, start = driver(request), 0
    for camera, format_, size, wanted in cases:
        got = np.ndarray(wanted.shape, wanted.dtype, answer, start)
        start += got.nbytes
        if camera.format == "nv12" and format_ != "nv12":  # from RGB in floats, so ties may differ
            assert np.abs(got.astype(int) - wanted).max() <= 1, (camera, format_, size)
            assert np.mean(got != wanted) < 0.03, (camera, format_, size)
        else:
            assert np.array_equal(got, wanted), (camera, format_, size)
    assert start == len(answer)


def converted(driver, values, dtype, from_scales=(0, 0), to_scales=(0, 0)):
    sides = TYPES[values.dtype.name], *from_scales, TYPES[dtype], *to_scales
    answer = driver(packed(0, values.size, *sides) + values.tobytes())
    return np.frombuffer(answer[:-1], dtype), bool(answer[-1])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32"])
def test_values_are_quantized_and_restored_as_in_python(driver, dtype):
    scales = Quantization(0.25, 3, dtype, None)
    ties, wide = np.arange(-400, 400) / 8, np.random.default_rng(0).normal(0, 2e4, 700)
    reals = np.float32([*ties, *wide])
    raw, _ = converted(driver, reals, dtype, to_scales=(0.25, 3))
    np.testing.assert_array_equal(raw, scales.to_raw(reals))
    restored, _ = converted(driver, raw, "float32", from_scales=(0.25, 3))
    np.testing.assert_array_equal(restored, scales.to_real(raw))


def test_every_half_becomes_its_float_and_back(driver):
    halves = np.arange(65536, dtype=np.uint16).view(np.float16)
    finite = halves[np.isfinite(halves)]
    for values, is_finite in ((halves, False), (finite, True), (np.float16([1, -np.inf]), False)):
        floats, floats_are_finite = converted(driver, values, "float32")
        again, halves_are_finite = converted(driver, floats, "float16")
        np.testing.assert_array_equal(floats, values.astype(np.float32))
        np.testing.assert_array_equal(again, values)
        assert floats_are_finite == halves_are_finite == is_finite
