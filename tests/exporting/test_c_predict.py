"""The exported `predict`, as a call and as a program, against Python's."""

import json
import os

import numpy as np
import onnx
import pytest
from PIL import Image, ImageOps

import npufit

import detectors as d
from c_projects import SYSTEMS, application, cmake, exported, exported_over
from chips import build_library
from graphs import make

pytestmark = [pytest.mark.board("cmake"), pytest.mark.filterwarnings("ignore:this ran")]
NAMES = ['"*/ \\n %s??/', "蓝\x1b[31m", "a/b\tc"]


def with_red(height, width, box):
    pixels = np.full((height, width, 3), 90, np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = 255, 0, 0
    return pixels


def saved(folder, pictures):
    folder.mkdir(exist_ok=True)
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


@pytest.fixture
def build(save, tmp_path):
    def build(model, target="cpu", pictures=None, **options):
        inputs = saved(tmp_path / "samples", pictures or [d.picture(1)])
        options = {"std": 255, "inputs": inputs, **options}
        return npufit.build(save(model, "net.onnx"), target, tmp_path / "bundle", **options).bundle

    return build


@pytest.fixture(scope="module")
def in_c(tmp_path_factory):
    """All these bundles take turns in one project, with the sanitizers."""
    projects = []

    def in_c(bundle):
        if not projects:
            folder = npufit.export(bundle, tmp_path_factory.mktemp("project") / "c").output
            projects.append(cmake(folder))
        return exported_over(projects[0], bundle)

    return in_c


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    sizes = [(64, 96), (301, 47), (33, 250), (2, 3)]
    pictures = [d.picture(seed, *size) for seed, size in enumerate(sizes, 1)]
    return saved(tmp_path_factory.mktemp("photos"), [*pictures, d.picture(5, 90, 70)[..., 0]])


def predict(project, *words):
    return project.run("model", *words, program="build/predict")


def assert_same(got, wanted, where=""):
    if isinstance(wanted, dict) and "lengths" in wanted:  # a pixel at a tie may fall either way
        one, other = (np.repeat(mask["values"], mask["lengths"]) for mask in (got, wanted))
        assert (got["width"], got["height"]) == (wanted["width"], wanted["height"])
        assert np.count_nonzero(one != other) <= 1, where
    elif isinstance(wanted, dict):
        assert got.keys() == wanted.keys(), where
        for key in wanted:
            assert_same(got[key], wanted[key], f"{where} {key}")
    elif isinstance(wanted, (list, tuple)):
        assert len(got) == len(wanted), where
        for number, pair in enumerate(zip(got, wanted, strict=True)):
            assert_same(*pair, f"{where} {number}")
    elif isinstance(wanted, float):
        assert got == pytest.approx(wanted, rel=1e-4, abs=2e-4), where
    else:
        assert got == wanted, where


def results_of_both(project, bundle, photos, **limits):
    options = [word for name, value in limits.items() for word in (f"--{name}", value)]
    done = predict(project, photos, "--json", "--draw", bundle.with_name("drawn"), *options)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["results"]
    assert_same(results, npufit.predict(bundle, photos, **limits).results)
    return results


DETECTORS = {
    "pose": (lambda: d.yolov8("pose", fields_last=True), {"resize": "crop:0.9"}),
    "masks": (lambda: d.yolov8_cut("masks"), {"resize": "letterbox", "names": NAMES}),
    "yolov5": (lambda: d.yolov5(cut=True), {"decode": "yolov5", "channel_order": "bgr"}),
    "yolox": (d.yolox, {"resize": "letterbox", "mean": [9, 20, 30]}),
    "class numbers": (lambda: d.with_class_numbers(best=20), {"threshold": 0.02}),
    "detr": (d.detr, {"threshold": 0.1}),
}


@pytest.mark.parametrize("family", DETECTORS)
def test_a_detector_gives_what_python_gives(build, in_c, photos, family):
    model, options = DETECTORS[family]
    project = in_c(bundle := build(model()[0], **options))
    usual = results_of_both(project, bundle, photos)
    assert sum(len(result["detections"]) for result in usual) > 5
    if family == "yolov5":  # it has more rows than a result may keep
        every = results_of_both(project, bundle, photos, threshold=0, overlap=1)
        assert max(len(result["detections"]) for result in every) == 300
    if family == "masks":
        assert "\x1b" not in predict(project, photos).stdout
        project.assert_verifies()


def other_model(task):
    net = d.Net()
    if task == "classes":
        return net.model(net.op("Flatten", net.op("GlobalAveragePool", net.head(8, 9))))
    if task == "probability":
        return net.model(net.op("Flatten", net.op("GlobalAveragePool", net.head(8, 1))))
    scores, axis, chosen = net.head(4, 1 if task == "one mask" else 4), 1, "chosen" in task
    if "text" in task:
        steps = net.op("Reshape", net.head(16, 5), [1, 5, -1])
        scores, axis = net.op("Softmax", net.op("Transpose", steps, perm=[0, 2, 1])), 2
    last = net.op("ArgMax", scores, axis=axis, keepdims=int(axis == 1)) if chosen else scores
    model = net.model(last, integers=[0] * chosen)
    onnx.helper.set_model_props(model, {"character": 'r\n"\n蓝'} if "text" in task else {})
    return model


@pytest.mark.parametrize(
    "task", ["classes", "probability", "text", "chosen text", "mask", "one mask", "chosen mask"]
)
def test_other_tasks_give_what_python_gives(build, in_c, photos, task):
    key, resize = task.split()[-1], "crop" if task == "mask" else "letterbox"
    bundle = build(other_model(task), decode=key, resize=resize)
    results = results_of_both(project := in_c(bundle), bundle, photos)
    assert len({json.dumps(result[key]) for result in results}) > 2
    assert predict(project, photos).stdout.endswith("Did 5 of 5 pictures.\n")


def test_a_tail_that_has_no_rows_runs_as_a_graph(build, in_c, photos, save):
    net, grid = d.Net(), d.cells([8])[0] * 8
    tail = make(
        "(float[1,2,8,12] y0) => (float[1,96,4] boxes, float[1,96,2] scores)",
        "p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(y0) s = Sigmoid(p) r = Reshape(s, rows) "
        "scores = Transpose<perm=[0,2,1]>(r) boxes = Identity(cells)",
        rows=[1, 2, 96],
        cells=np.float32(np.hstack([grid, grid + 8])[None]),
    )
    bundle = build(net.model(net.head(8, 2, -2)), decode=save(tail))
    assert results_of_both(project := in_c(bundle), bundle, photos)[0]["detections"]
    assert (project.folder / "model" / "decode.onnx").exists()


def extent(result):
    boxes = np.array([found["box"] for found in result["detections"]])
    return [*boxes[:, :2].min(0), *boxes[:, 2:].max(0)]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_an_input_of_integers_takes_the_normalisation_of_the_training(build, in_c, tmp_path, dtype):
    photo = with_red(64, 96, box := (32, 16, 64, 48))
    bundle = build(d.taking_bytes(d.red_finder(), dtype), pictures=[photo])
    (result,) = results_of_both(in_c(bundle), bundle, saved(tmp_path / "files", [photo]))
    assert extent(result) == pytest.approx(box, abs=0.2)


def test_each_kind_of_file_maps_back_to_the_pixels_that_a_viewer_shows(build, in_c, tmp_path):
    project = in_c(bundle := build(d.red_finder(), resize="letterbox"))
    (folder := tmp_path / "files").mkdir()
    box, exif = (32, 16, 64, 48), Image.Exif()
    shown = Image.fromarray(with_red(128, 192, box))
    for way in range(1, 9):
        stored = shown.copy()
        stored.getexif()[274], exif[274] = {6: 8, 8: 6}.get(way, way), way
        exif.endian = "<>"[way % 2]
        for suffix in ("jpg", "png"):
            ImageOps.exif_transpose(stored).save(folder / f"{way}.{suffix}", exif=exif)
    shown.rotate(180).save(folder / "xmp.jpg", xmp=b'<a tiff:Orientation="3"/>')
    shown.convert("CMYK").save(folder / "inks.jpg")
    shown.save(folder / "progressive.JPEG", progressive=True)
    shown.quantize(4).save(folder / "palette.png")
    clear = np.dstack([with_red(128, 192, (0, 0, 192, 128)), np.asarray(shown)[..., 0]])
    Image.fromarray(clear).save(folder / "transparent.png")
    results = results_of_both(project, bundle, folder)
    assert [*map(extent, results)] == [pytest.approx(box, abs=0.2)] * 21
    drawn = Image.open(tmp_path / "drawn" / "6.png")
    assert (drawn.size, drawn.getpixel((150, 100))) == ((192, 128), (90, 90, 90))
    assert drawn.getpixel((32, 44)) not in ((255, 0, 0), (90, 90, 90))

    places = [((32, 192), (32, 0, 64, 32)), ((256, 64), (0, 96, 64, 160)), ((8, 12), (2, 1, 4, 3))]
    odd = saved(tmp_path / "odd", [with_red(*size, box) for size, box in places])
    boxes = [pytest.approx(box, abs=0.2) for _, box in places]
    assert [*map(extent, results_of_both(project, bundle, odd))] == boxes


def test_a_broken_picture_gets_an_error_and_the_others_are_done(build, in_c, tmp_path):
    project, folder = in_c(build(d.red_finder())), tmp_path / "files"
    good = Image.fromarray(with_red(64, 96, (32, 32, 48, 48)))
    (folder / "more").mkdir(parents=True)
    for name in ("a.jpg", "b.png", "more/a.jpg", strange := os.fsdecode(b'z"\n\xff.png')):
        good.save(folder / name)
    for name, source in (("cut.jpg", "a.jpg"), ("cut.png", "b.png")):
        (folder / name).write_bytes((folder / source).read_bytes()[:-100])
    (folder / "empty.jpg").touch()
    done = project.run(
        *("model", folder, folder / "missing.png", folder / "more", "--json"),
        *("--draw", drawn := tmp_path / "drawn"),
        program="build/predict",
    )
    said = json.loads(done.stdout)
    by_name = {os.path.relpath(result["file"], folder): result for result in said["results"]}
    broken = [name for name, result in by_name.items() if "error" in result]
    assert (done.returncode, said["ok"]) == (2, False)
    assert broken == ["cut.jpg", "cut.png", "empty.jpg", "missing.png"]
    assert all(f"cannot read {folder / name} (" in done.stderr for name in broken)
    for name in ("a.jpg", "b.png", strange, "more/a.jpg"):
        assert extent(by_name[name]) == pytest.approx([32, 32, 48, 48], abs=0.2)
    assert len([*drawn.iterdir()]) == 4

    before = (folder / "a.jpg").read_bytes()
    for words, reason in (
        ([folder, "--draw", folder], "inputs are never changed"),
        ([folder, "--draw", folder / "a.jpg"], "Choose another --draw"),
        ([folder, "--threshold", "25"], "from 0 to 1"),
        ([], "no JPEG or PNG"),
    ):
        done = predict(project, *words)
        assert (done.returncode, reason in done.stderr) == (2, True)
    assert (folder / "a.jpg").read_bytes() == before


# It finds a red box in an NV12 frame with padded rows, and then in a buffer that it fills itself.
CALLS = r"""
#include <stdio.h>
#include <string.h>
#include "net_model.h"

#ifdef COUNTS
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t);
static int allocations;
void *malloc(size_t size) { return allocations++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }
#else
enum { allocations };
#endif

static uint8_t nv12[200 * 96];

static void print_extent(const npufit_result *result) {
    float all[] = {1e9f, 1e9f, 0, 0};
    for (int n = 0; n < 4 * result->count; n++) {
        float value = result->items[n / 4].box[n % 4];
        if (n % 4 < 2 ? value < all[n % 4] : value > all[n % 4]) all[n % 4] = value;
    }
    printf("%.0f %.0f %.0f %.0f\n", all[0], all[1], all[2], all[3]);
}

int main(int count, char **words) {
    net_model *model;
    npufit_frame frame = {NPUFIT_NV12, 192, 64, nv12, 200, NULL};
    npufit_result result;
    npufit_buffer buffer;
    for (int i = 0; i < 200 * 96; i++) {
        int x = i % 200, y = i < 200 * 64 ? i / 200 : (i / 200 - 64) * 2;
        bool red = x >= 32 && x < 64 && y >= 16 && y < 48;
        nv12[i] = i < 200 * 64 ? (red ? 76 : 90) : !red ? 128 : x % 2 ? 255 : 85;
    }
    if (net_model_open(&model, words[count - 1], NULL)) return 1;
    int before = allocations;
    if (net_model_predict(model, &frame, NULL, &result)) return 2;
    printf("%d %d\n", before > 0, allocations - before);
    print_extent(&result);

    if (!net_model_predict_buffer(model, NULL, &result)) return 3;
    if (net_model_input_buffer(model, 384, 128, &buffer)) return 4;
    for (int y = 0; y < 16; y++)
        for (int x = 24; x < 40; x++) {
            uint8_t *row = buffer.data + (buffer.target.top + y) * buffer.stride;
            uint8_t *chroma = buffer.data + (64 + (buffer.target.top + y) / 2) * buffer.stride;
            if (buffer.format == NPUFIT_NV12) row[x] = 76, chroma[x] = x % 2 ? 255 : 85;
            else memcpy(row + 3 * x, "\xff\0", 3);
        }
    if (net_model_predict_buffer(model, NULL, &result)) return 5;
    print_extent(&result);
    printf("%d\n", buffer.is_direct);

    frame.stride = 100;
    if (!net_model_predict(model, &frame, NULL, &result)) return 6;
    puts(net_model_error(model));
    net_model_close(model);
    return 0;
}
"""


def assert_calls_work(app, model, *, is_direct):
    done = app.run(model, program="build/app")
    assert done.returncode == 0, done.stderr
    counts, of_frame, of_buffer, direct, refusal = done.stdout.splitlines()
    for found, box in ((of_frame, [32, 16, 64, 48]), (of_buffer, [96, 0, 160, 64])):
        assert [*map(int, found.split())] == pytest.approx(box, abs=1)
    assert (int(direct), "stride is 100" in refusal) == (is_direct, True)
    return counts


WITHOUT_FILES = {"CMAKE_DISABLE_FIND_PACKAGE_JPEG": "ON"}


def test_the_calls_allocate_nothing_and_need_no_other_library(build, tmp_path):
    bundle = build(d.red_finder(), resize="letterbox")
    folder = npufit.export(bundle, tmp_path / "c", plain_c=True).output
    source = f"#define COUNTS{CALLS}"
    app = application(tmp_path / "app", source, folder, sanitize=False, **WITHOUT_FILES)
    assert assert_calls_work(app, folder / "model", is_direct=False) == "1 0"
    built = {path.name for path in app.folder.glob("build/net_model/net_model_*")}
    assert built == {"net_model_verify"}


def red_finder_for_int8():
    net, grid = d.Net(), d.cells([8])[0] * 8 + 4
    means = np.eye(3)[..., None, None] * np.full((8, 8), 1 / 64)
    colours = net.op("Conv", "x", means, strides=[8, 8])
    heads = [(np.full((4, 3), 0.01), np.zeros(4)), ([[20, -10, -10]], np.array([-15]))]
    maps = [net.op("Conv", colours, np.reshape(w, (-1, 3, 1, 1)), bias) for w, bias in heads]
    offsets, logits = (net.op("Reshape", own, [1, -1, 96]) for own in maps)
    boxes = net.op("Add", offsets, np.hstack([grid, np.full(grid.shape, 8)]).T)
    return net.model(net.op("Concat", boxes, net.op("Sigmoid", logits), axis=1))


RED_PICTURES = [with_red(64, 96, (8 * n, 8, 8 * n + 16, 24)) for n in range(4)]


@pytest.mark.board("arm-linux-gnueabihf-gcc", "qemu-arm")
@pytest.mark.parametrize(
    ("target", "form", "library", "system"),
    [
        pytest.param("rv1106", "rgb8", "rknnmrt", "armhf", marks=pytest.mark.rknn),
        pytest.param("x5", "nv12", "dnn", "host", marks=pytest.mark.horizon),
    ],
)
def test_a_frame_goes_straight_into_the_npus_buffer(
    build, tmp_path, chip, target, form, library, system
):
    options = {"resize": "letterbox", "input_format": form}
    bundle = build(red_finder_for_int8(), target, RED_PICTURES, **options)
    sdk = build_library(library, tmp_path / "sdk", SYSTEMS[system][0])
    folder = npufit.export(bundle, tmp_path / "c").output
    roots = {"RKNN_ROOT": sdk, "DNN_ROOT": sdk}
    app = application(tmp_path / "app", CALLS, folder, system=system, **roots, **WITHOUT_FILES)
    assert_calls_work(app, folder / "model", is_direct=True)
    assert not [*folder.rglob("*onnx*")]


@pytest.mark.rknn
@pytest.mark.filterwarnings("ignore:.*simulat")
def test_pixels_are_quantized_as_they_are_written_and_the_tail_reads_integers(
    build, tmp_path, chip
):
    bundle = build(red_finder_for_int8(), "rk3588", RED_PICTURES, precision="int8")
    project = exported(bundle, RKNN_ROOT=build_library("rknnrt", tmp_path / "sdk"))
    project.assert_verifies()
    assert ".zero_points = " in (project.folder / "src" / "net_model.c").read_text()
    assert all(r["detections"] for r in results_of_both(project, bundle, tmp_path / "samples"))
