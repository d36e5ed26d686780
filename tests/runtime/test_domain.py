"""Each call refuses an input outside the bundle's domain, and a NaN of the bundle's own."""

from dataclasses import replace

import numpy as np
import pytest

import npufit
from npufit.bounds import Bounds
from npufit.runtime.domain import intersection
from npufit.runtime.manifest import read_manifest

from c_projects import application
from graphs import make, run

PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include "net_model.h"

int main(int count, char **words) {
    net_model *model;
    net_model_outputs made;
    if (net_model_open(&model, words[1], NULL)) return 1;
    for (int i = 2; i < count; i++) {
        float x[300] = {0};
        x[299] = strtof(words[i], NULL);
        net_model_inputs given = {.x = x};
        if (net_model_run(model, &given, &made)) puts(net_model_error(model));
        else printf("%g\n", made.y[299]);
    }
    net_model_close(model);
    return 0;
}

const char *__lsan_default_suppressions(void) { return "leak:cpuinfo_"; }
"""
TAKES = "but this bundle takes only values from -2 to 100, of which at least one is as large as 0.5"
# The stream's state is the sum of exp(x), so a refused call must add nothing.
CALLS = [
    (1, f"{np.e:g}"),
    (-2.5, f"input 'x' holds -2.5, {TAKES}: why. Give an input within these bounds."),
    (101, "input 'x' holds 101, but"),
    (0.25, "input 'x' has a largest magnitude of 0.25, but"),
    (100, "output 'next' holds NaN or infinity, though each input is finite"),
    (-2, f"{np.e + np.exp(-2):g}"),
    (np.nan, "input 'x' has a largest magnitude of 0, but"),
]


@pytest.fixture
def bundle(save, tmp_path):
    model = make(
        "(float[300] x, float[300] sum) => (float[300] next, float[300] y)",
        "e = Exp(x) next = Add(sum, e) y = Abs(next)",
    )
    result = npufit.build(save(model, "net.onnx"), "cpu", tmp_path / "net", state={"sum": "next"})
    manifest = read_manifest(result.bundle)
    assert (result.domain, manifest.finite) == ({}, ())
    entry = replace(manifest.entries[0], domain={"x": Bounds(-2, 100, 0.5, "why")})
    replace(manifest, entries=(entry,), finite=("next", "y")).write(result.bundle)
    return result.bundle


def test_a_stream_refuses_and_keeps_its_state(bundle):
    stream = npufit.load(bundle).stream()
    for value, wanted in CALLS:
        try:
            said = f"{stream.run({'x': np.float32([0] * 299 + [value])})['y'][299]:g}"
        except npufit.NpufitError as error:
            said = str(error)
        assert said.startswith(wanted)


def test_a_nan_that_came_in_is_no_error(bundle):
    x = np.float32([1] * 299 + [np.nan])
    assert np.isnan(npufit.load(bundle).stream().run({"x": x})["y"][299])


@pytest.mark.board("cmake")
def test_c_says_the_same(bundle, tmp_path):
    folder = npufit.export(bundle, tmp_path / "c").output
    app = application(tmp_path / "app", PROGRAM, folder)
    done = app.run(folder / "model", *(value for value, _ in CALLS), program="build/app")
    for said, (_, wanted) in zip(done.stdout.splitlines(), CALLS, strict=True):
        assert said.replace('"', "'").startswith(wanted)


def test_an_intersection_keeps_the_limits_that_bind_and_their_reasons():
    wide, low = Bounds(-9, 9, reason="wide"), Bounds(0, 20, reason="low")
    both = intersection({"a": wide, "b": wide}, {"a": low}, {"a": Bounds(max=3, reason="high")})
    assert both == {"a": Bounds(0, 3, None, "low; high"), "b": wide}


@pytest.mark.rknn
def test_an_overflow_of_fp16_is_an_error(save, tmp_path):
    path = save(make("(float[1,8,4,4] x) => (float[1,8,4,4] y)", "y = Conv(x, w)", w=(8, 8, 1, 1)))
    bundle = npufit.build(path, "rk3588", tmp_path / "out").bundle
    assert read_manifest(bundle).finite == ("y",)
    loud = {"x": np.full((1, 8, 4, 4), 6e4, np.float32)}
    assert np.abs(run(path, loud)["y"]).max() > 65504
    with pytest.raises(npufit.NpufitError, match="NaN or infinity"):
        npufit.run(bundle, loud)
