import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import npufit
from npufit.graph.io import load_model, to_proto
from npufit.graph.serializing import in_pieces

from graphs import assert_same, make, small_net


@pytest.fixture
def saved(tmp_path):
    """`models/model.onnx`, with its weights in `models/w.data`."""
    (folder := tmp_path / "models").mkdir()
    options = {"save_as_external_data": True, "location": "w.data", "size_threshold": 0}
    onnx.save(small_net(), folder / "model.onnx", **options)
    return folder / "model.onnx"


def test_a_model_in_pieces_has_the_bytes_of_the_whole(saved, save):
    inline = small_net()
    inline.doc_string, inline.graph.doc_string = "before the graph", "after the weights"
    onnx.helper.set_model_props(inline, {"after": "the graph"})
    for model in (load_model(file).model for file in (saved, save(inline))):
        whole = to_proto(model).SerializeToString()
        assert b"".join(in_pieces(model)) == whole == to_proto(model).SerializeToString()


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_weights_outside_the_folder_are_not_read(saved, tmp_path, way):
    outside = saved.with_name("w.data").rename(tmp_path / "w.data")
    saved.with_name("link").symlink_to(outside)
    model = onnx.load(saved, load_external_data=False)
    location = {"parent": "../w.data", "absolute": str(outside), "link": "link"}[way]
    model.graph.initializer[0].external_data[0].value = location
    saved.write_bytes(model.SerializeToString())
    with pytest.raises(npufit.NpufitError, match="outside its folder"):
        npufit.check(saved, "cpu")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_download_cache_of_links(saved, save, tmp_path, link):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "w.data"):
        link(saved.with_name(name).rename(saved.with_name(f"blob-{name}")), snapshot / name)
    result = npufit.fix(snapshot / "model.onnx", "cpu", tmp_path / "out.onnx")
    assert_same(save(small_net()), result.output)


def test_a_constant_node_with_external_data(save, tmp_path):
    def model():
        made = make("(float[4] x) => (float[4] y)", "y = Add(x, k)")
        value = onnx.numpy_helper.from_array(np.arange(4, dtype=np.float32))
        made.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["k"], value=value))
        return made

    options = {"save_as_external_data": True, "convert_attribute": True, "size_threshold": 0}
    path = save(model(), location="k.data", **options)
    assert_same(save(model()), npufit.fix(path, "cpu", tmp_path / "out.onnx").output)
    (tmp_path / "k.data").unlink()
    with pytest.raises(npufit.NpufitError, match=r"k\.data"):
        npufit.check(path, "cpu")


def test_a_file_of_many_weights_is_opened_once(save):
    body = " ".join(f"t{n + 1} = Add(t{n}, w{n})" for n in range(50))
    model = make("(float[4] t0) => (float[4] t50)", body, **{f"w{n}": (4,) for n in range(50)})
    path = save(model, save_as_external_data=True, location="many.data", size_threshold=0)
    loaded = load_model(path).model
    assert (
        to_proto(loaded).graph.initializer[9].raw_data
        == onnx.load(path).graph.initializer[9].raw_data
    )
    assert Path("/proc/self/maps").read_text().count("many.data") == 1
