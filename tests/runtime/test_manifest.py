"""Manifest format 2: what it says is what runs, and the rest is refused."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import npufit
from npufit.runtime.manifest import read_manifest
from npufit.runtime.program import Entry, Layout, State, Step

from graphs import small_net

RELEASED = Path(__file__).parents[1] / "released" / "9d7565f"
FORMAT_1 = sorted(path.parent.name for path in RELEASED.glob("*/manifest.json"))
PLAIN = Layout("y", 0, "float32", (1, 8, 8, 8), (512, 64, 8, 1), 2048)


def content_of(bundle):
    return json.loads((bundle / "manifest.json").read_text())


def migrated(name, tmp_path):
    bundle = shutil.copytree(RELEASED / name, tmp_path / name)
    read_manifest(bundle).write(bundle)
    return bundle


@pytest.fixture
def bundle(tmp_path):
    return migrated("bundle-1", tmp_path)


@pytest.fixture
def split(tmp_path):
    return migrated("several-parts", tmp_path)


def change(bundle, **changes):
    replace(read_manifest(bundle), **changes).write(bundle)


def set_steps(bundle, order, **changes):
    (entry,) = read_manifest(bundle).entries
    change(bundle, entries=(replace(entry, steps=tuple(map(Step, order))),), **changes)


def set_layouts(bundle, **layouts):
    (part,) = read_manifest(bundle).parts
    change(bundle, parts=(replace(part, **layouts),))


def assert_refused(bundle, message):
    for use in (npufit.load, npufit.verify, lambda f: npufit.run(f, f / "sample.npz")):
        with pytest.raises(npufit.NpufitError, match=message):
            use(bundle)


def test_a_build_writes_one_entry_no_state_and_each_tensors_layout(save, tmp_path):
    content = content_of(npufit.build(save(small_net()), "cpu", tmp_path / "b").bundle)
    repeated = {key: content[key] for key in ("inputs", "outputs", "raw_outputs", "tail", "domain")}
    assert (content["format_version"], content["state"]) == (2, [])
    assert content["entries"] == [repeated | {"steps": [{"part": 0}]}]
    (part,) = content["parts"]
    layout = part["input_layouts"]["x"]
    assert (layout["shape"], layout["strides"]) == ([1, 3, 8, 8], [192, 64, 8, 1])
    assert part["output_layouts"]["y"]["dtype"] == "float32"


@pytest.mark.parametrize("name", FORMAT_1)
def test_the_migration_keeps_all_of_format_1(tmp_path, name):
    old, new = content_of(RELEASED / name), content_of(migrated(name, tmp_path))
    assert (old.pop("format_version"), new["format_version"]) == (1, 2)
    for before, after in zip(old.pop("parts"), new["parts"], strict=True):
        assert before.items() <= after.items()
    assert old.items() <= new.items()
    (entry,) = new["entries"]
    assert [step["part"] for step in entry["steps"]] == [*range(len(new["parts"]))]


def test_the_migration_gives_the_entry_the_scales_and_the_tail(tmp_path):
    raw = {"y": {"scale": [0.5], "zero_point": 3, "dtype": "int8", "shape": [1, 8, 8, 8]}}
    tail = {"y": {"raw": "y", "offset": 0, "shape": [512], "strides": [1]}}
    old = content_of(RELEASED / "bundle-1") | {"raw_outputs": raw, "tail": tail}
    (tmp_path / "manifest.json").write_text(json.dumps(old))
    (entry,) = read_manifest(tmp_path).entries
    assert (entry.raw_outputs["y"].scale, entry.tail["y"].shape) == ([0.5], [512])


def test_entries_state_and_layouts_are_read_as_they_were_written(bundle):
    manifest = read_manifest(bundle)
    layout = Layout("y_0", 1, "int8", (1, 8, 8, 8), (1024, 128, 16, 1), 1024, "NHWC", [0.5], 3)
    second = replace(manifest.parts[0], output_layouts={"y": layout})
    manifest = replace(
        manifest,
        parts=(*manifest.parts, second),
        entries=(*manifest.entries, Entry(second.inputs, second.outputs, (Step(1),))),
        state=(State("x", "y", "state.npz", 2),),
    )
    manifest.write(bundle)
    assert read_manifest(bundle) == manifest


def test_the_steps_give_the_order_not_the_list_of_parts(split):
    parts, feeds = read_manifest(split).parts, split / "sample.npz"
    before = npufit.run(split, feeds).outputs
    set_steps(split, reversed(range(len(parts))), parts=parts[::-1])
    np.testing.assert_equal(npufit.run(split, feeds).outputs, before)


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ([1, 0, 2], "is read before a step makes it"),
        ([0, 1], "steps do not match its parts"),
        ([0, 1, 2, 3], "steps do not match its parts"),
        ([0, 1, -1], "steps do not match its parts"),
    ],
)
def test_steps_that_cannot_run_are_refused(split, order, message):
    set_steps(split, order)
    assert_refused(split, message)


def test_a_plain_layout_runs(bundle):
    set_layouts(bundle, output_layouts={"y": PLAIN})
    assert npufit.verify(bundle).ok


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "name": "y_0",
        "index": 1,
        "dtype": "float16",
        "shape": (1, 8, 64, 1),
        "strides": (1024, 128, 16, 1),
        "size_bytes": 4096,
        "order": "NHWC",
        "scale": 0.5,
        "zero_point": 3,
    }.items(),
)
def test_a_layout_that_needs_a_conversion_is_refused(bundle, key, value):
    set_layouts(bundle, output_layouts={"y": replace(PLAIN, **{key: value})})
    assert_refused(bundle, rf"conversion of 'y' for model.onnx \(the file has {key} ")


def test_an_inputs_layout_counts_too(bundle):
    layout = Layout("x", 0, "float32", (1, 8, 8, 3), (192, 24, 3, 1), 768, "NHWC")
    set_layouts(bundle, input_layouts={"x": layout})
    assert_refused(bundle, r"conversion of 'x'.*\(1, 8, 8, 3\)")


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (["colour"], [], "the key colour, which this npufit does not know"),
        (["entries", 0, "steps", 0, "repeat"], 4, r"the key entries\[0\].steps\[0\].repeat"),
        (["entries", 0, "steps", 0, "part"], "0", r"steps\[0\].part has the wrong type"),
        (["entries"], [], "it has no entry"),
        (["format_version"], 0, "there is no format 0"),
        (["state"], [{"input": "h", "output": "y"}], "h=y names an unknown tensor"),
        (["parts", 0, "input_layouts", "z"], None, "model.onnx has no tensor 'z'"),
        (["tail", "y"], {"raw": "y", "offset": 1, "shape": [], "strides": []}, "first entry's"),
    ],
)
def test_a_fault_in_the_manifest_is_named(bundle, where, value, message):
    node = content = content_of(bundle)
    for key in where[:-1]:
        node = node[key]
    node[where[-1]] = value
    (bundle / "manifest.json").write_text(json.dumps(content))
    assert_refused(bundle, message)
