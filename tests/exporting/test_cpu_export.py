"""`npufit export` of cpu bundles, with the real onnxruntime and the sanitizers."""

import shutil
import subprocess

import numpy as np
import onnx
import pytest

import npufit

from c_projects import application, cmake, exported
from decoders import ENCODED, WIDTH, decoder, merged
from graphs import any_width, cell, make, of, run, small_net, unfold

pytestmark = pytest.mark.board("cmake")
NAMES = ["a/b:0", "*/ int x; /*", "输出", '"??/\\', "int", "7", "a_b_0", "y\nz"]


@pytest.fixture
def build(save, tmp_path):
    def build(model, name="net", **options):
        result = npufit.build(save(model, f"{name}.onnx"), "cpu", tmp_path / name, **options)
        assert result.ok, result.findings
        return result.bundle

    return build


def with_weight(model, change):
    weight = model.graph.initializer[0]
    changed = change(onnx.numpy_helper.to_array(weight).copy())
    weight.CopyFrom(onnx.numpy_helper.from_array(changed, weight.name))
    return model


def test_verify_passes_and_fails_when_the_file_is_swapped(build):
    project = exported(build(small_net()))
    assert "A call takes" in project.assert_verifies()
    assert project.run().returncode == 0

    def one_channel_a_little_off(weight):
        weight[5] *= 1.002
        return weight

    onnx.save(
        with_weight(small_net(), one_channel_a_little_off), project.folder / "model/model.onnx"
    )
    done = project.verify()
    assert (done.returncode, "has changed since the export" in done.stdout) == (1, True)
    assert "DIFFERS: at" in done.stdout

    (project.folder / "model/model.onnx").write_bytes(b"nothing")
    done = project.verify()
    assert (done.returncode, "onnxruntime" in done.stdout, done.stderr) == (1, True, "")
    sample = project.folder / "model/sample.bin"
    sample.write_bytes(sample.read_bytes()[:-9])
    done = project.verify()
    assert (done.returncode, "damaged" in done.stderr) == (2, True)


PROGRAM = r"""
#include <stdio.h>
#include "cell_model.h"
#include "wide_model.h"

static float x[3 * 8 * 40];

int main(int count, char **words) {
    cell_model *cell, *other;
    wide_model *wide;
    if (count != 3 || cell_model_open(&cell, words[1], NULL) ||
        cell_model_clone(&other, cell, NULL) || wide_model_open(&wide, words[2], NULL))
        return 1;
    for (int i = 0; i < 3 * 8 * 40; i++) x[i] = (float)(i % 7) - 3;

    cell_model_inputs step = {.x = x};
    cell_model_outputs made;
    for (int i = 0; i < 4; i++) {
        if (i == 2) cell_model_reset(cell);
        if (cell_model_run(i == 3 ? other : cell, &step, &made)) return 2;
        printf("%.9g\n", made.y[7]);
    }
    wide_model_outputs line;
    for (int width = 16; width <= 40; width += 12) {
        wide_model_inputs given = {.x = x, .x_shape = {1, 3, 8, width}};
        if (wide_model_run(wide, &given, &line)) puts(wide_model_error(wide));
        else printf("%.9g\n", line.y[line.y_shape[3] * 64 - 1]);
    }
    step.x = NULL;
    if (cell_model_run(cell, &step, &made)) puts(cell_model_error(cell));
    cell_model_close(other);
    cell_model_close(cell);
    wide_model_close(wide);
    return 0;
}

const char *__lsan_default_suppressions(void) { return "leak:cpuinfo_"; }
"""


def test_state_and_two_shapes_in_one_program_of_the_users(build, tmp_path):
    first = np.full((1, 32), 0.25, np.float32)
    steps = {"x": np.random.default_rng(0).standard_normal((9, 1, 16), np.float32), "h": first}
    bundles = [
        build(cell(), "cell", state={"h": "h_out"}, inputs=steps),
        build(any_width(), "wide", shapes={"x": [[1, 3, 8, 16], [1, 3, 8, 40]]}),
    ]
    folders = [npufit.export(bundle, f"{bundle}-c").output for bundle in bundles]
    app = application(tmp_path / "app", PROGRAM, *folders)
    for name, folder in zip(("cell", "wide"), folders, strict=True):
        done = app.run(folder / "model", 0, program=f"build/{name}_model/{name}_model_verify")
        assert done.returncode == 0, done.stdout + done.stderr
    assert "for x [1, 3, 8, 40]" in done.stdout

    done = app.run(*(bundle / "model" for bundle in folders), program="build/app")
    assert done.returncode == 0, done.stderr
    *ys, narrow, refused, wide, missing = done.stdout.splitlines()
    x = np.arange(960, dtype=np.float32) % 7 - 3
    one = run(tmp_path / "cell.onnx", {"x": x[None, :16], "h": first})
    two = run(tmp_path / "cell.onnx", {"x": x[None, :16], "h": one["h_out"]})
    wanted = [outputs["y"][0, 7] for outputs in (one, two, one, one)]
    for width in (16, 40):
        feeds = {"x": x[: 24 * width].reshape(1, 3, 8, width)}
        wanted.append(run(tmp_path / "wide.onnx", feeds)["y"].flat[-1])
    np.testing.assert_allclose([*map(float, [*ys, narrow, wide])], wanted, atol=1e-4)
    assert "has the shape [1, 3, 8, 28], and the model is not built for that" in refused
    assert missing == 'input "x" is null. Give its values.'


COUNTING = r"""
#include <stdio.h>
#include "net_model.h"

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t);
static int calls;
static float x[16 * 64 * 64];
void *malloc(size_t size) { return calls++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return calls++, __libc_calloc(count, size); }

int main(void) {
    net_model *model;
    net_model_inputs inputs = {x};
    net_model_outputs outputs;
    if (net_model_open(&model, "../c/model", NULL)) return 1;
    int before = calls, failed = net_model_run(model, &inputs, &outputs), during = calls - before;
    printf("%d %d %d", before > 0, failed, during);
    return 0;
}
"""


def test_a_run_allocates_nothing(build, tmp_path):
    model = of("a = Tanh(x) b = Softmax<axis = 1>(a) y = Mul(a, b)", (1, 16, 64, 64))
    folder = npufit.export(build(model), tmp_path / "c", plain_c=True).output
    app = application(tmp_path / "app", COUNTING, folder, sanitize=False)
    assert app.run(program="build/app").stdout == "1 0 0"


@pytest.mark.parametrize("plain_c", [False, True])
def test_any_name_gives_valid_c(build, plain_c):
    count = len(NAMES)
    signature = f"(float[2,3] x) => ({', '.join(f'float[2,3] y{n}' for n in range(count))})"
    body = " ".join(f"y{n} = Add(x, w{n})" for n in range(count))
    model = make(signature, body, **{f"w{n}": (2, 3) for n in range(count)})
    for node, output, name in zip(model.graph.node, model.graph.output, NAMES, strict=True):
        node.name = node.output[0] = output.name = name
        node.input[0] = model.graph.input[0].name = "图像 */"
    project = exported(build(model, "3 模型*"), plain_c=plain_c)
    assert project.assert_verifies().count("agrees (") == count
    header = next(project.folder.glob("include/*model.h"))
    subprocess.run(["c++", "-fsyntax-only", "-Wall", "-Werror", "-x", "c++", header], check=True)


def test_open_sizes_constants_copies_and_a_selection(build):
    model = make(
        """(float[N,6] x, int64[N] k) => (float[N,2] best, int64[N,2] places, int64[?,?] found,
            float[3] fixed, float[N,6] same, bool[N] odd)""",
        """best, places = TopK(x, two) large = Greater(x, half) found = NonZero(large)
           fixed = Identity(w) same = Identity(x) odd = Cast<to = 9>(k)""",
        two=[2],
        half=0.5,
        w=(3,),
    )
    random = np.random.default_rng(0)
    inputs = {"x": random.standard_normal((5, 6), np.float32), "k": np.arange(5)}
    assert exported(build(model, inputs=inputs)).assert_verifies().count("agrees (") == 6


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (decoder(mask=True, positions=True), None),
        (merged(), {"encoder_hidden_states": [1, ENCODED, WIDTH]}),
    ],
    ids=["plain", "with cross-attention"],
)
def test_a_decoder_keeps_its_cache(build, model, shapes):
    project = exported(build(model, max_length=10, shapes=shapes))
    project.assert_verifies()
    source = project.folder / "runtime" / "run.c"
    source.write_text(source.read_text().replace("past < state->shape[axis]", "past < 1"))
    assert "DIFFERS" in cmake(project.folder).verify().stdout


def test_int8_and_a_strided_copy(build):
    samples = {"x": np.random.default_rng(0).standard_normal((16, 1, 3, 8, 8), np.float32)}
    project = exported(build(small_net(), precision="int8", inputs=samples))
    project.assert_verifies()
    other = build(
        with_weight(small_net(), lambda w: w * 1.1), "other", precision="int8", inputs=samples
    )
    shutil.copy(other / "model.onnx", project.folder / "model")
    assert "DIFFERS" in project.verify().stdout

    project = exported(build(unfold((2, 3, 90, 90), (30, 30), (3, 3), pads=(1, 2)), "patches"))
    assert (project.folder / "runtime" / "copy.c").exists()
    project.assert_verifies()


def test_nothing_of_the_users_is_replaced(build, tmp_path, cli):
    bundle, folder = build(small_net()), tmp_path / "c"
    assert "cmake -B build" in cli("export", bundle, "-o", folder).out
    (folder / "build").mkdir()
    (folder / "build" / "CMakeCache.txt").touch()
    assert cli("export", bundle, "-o", folder, "--json").json["variables"] == ["ONNXRUNTIME_ROOT"]
    for name, words in (("src/net_model.c", "you have changed"), ("main.c", "no export wrote")):
        (folder / name).write_text("mine")
        outcome = cli("export", bundle, "-o", folder)
        assert (outcome.status, words in outcome.err) == (2, True)
        assert (folder / name).read_text() == "mine"
    assert "holds the bundle" in cli("export", bundle, "-o", tmp_path).err


def test_a_bundle_that_is_not_compiled_is_refused(save, tmp_path):
    bundle = npufit.build(save(small_net()), "rk3588", tmp_path / "b", compiler=False).bundle
    with pytest.raises(npufit.NpufitError, match="without --no-compiler"):
        npufit.export(bundle, tmp_path / "c")
    assert not (tmp_path / "c").exists()
