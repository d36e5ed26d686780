"""The exported C before and after a detector, against OpenCV and a plain decoding loop.

    python benchmarks/predict_c.py PREFIX

PREFIX holds onnxruntime's C library. CMake must find OpenCV's imgproc, such as Debian's
libopencv-imgproc-dev. The frame is 1080p NV12, and the head is that of a YOLOv8 for 640 x 640, with
20 objects in 200 cells. The model itself runs once, and is then left out.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import npufit

LISTS = """
enable_language(CXX)
find_path(OPENCV_INCLUDE opencv2/imgproc.hpp PATH_SUFFIXES opencv4 opencv5 REQUIRED)
find_library(OPENCV_CORE opencv_core REQUIRED)
find_library(OPENCV_IMGPROC opencv_imgproc REQUIRED)
add_executable(turns "{source}" skip.c)
target_include_directories(turns PRIVATE runtime ${{OPENCV_INCLUDE}})
target_link_libraries(turns ${{MODEL}} ${{OPENCV_IMGPROC}} ${{OPENCV_CORE}})
# onnxruntime may bring a newer C++ library than that of the compiler.
target_link_options(turns PRIVATE -Wl,--allow-shlib-undefined)
"""
SKIP = """
#include "predictor.h"

static int nothing(npufit_task *task) { return !task; }

/* Gives the head. From now on, a run leaves that as it is. */
const float *skip_the_model(npufit_session *session) {
    static npufit_engine engine;
    static npufit_part part;
    part = *session->tasks->part;
    engine = *part.engine;
    engine.run = nothing;
    part.engine = &engine;
    session->tasks->part = &part;
    return npufit_port_tensor(session->tasks, 1)->data;
}

const void *input_of(npufit_session *session) { return session->predictor->canvas.input.data; }
"""
MODEL = """
<ir_version: 8, opset_import: ["": 17]>
yolo ({input} x) => (float[1,84,8400] y) <float tiny = {{1e-9}}> {{
    real = Cast<to = 1>(x) mean = ReduceMean<keepdims = 0>(real)
    little = Mul(mean, tiny) y = Add(head, little)
}}
"""


def head():
    random = np.random.default_rng(0)
    rows = np.hstack([random.uniform(8, 600, (8400, 4)), random.uniform(0, 1e-3, (8400, 80))])
    for cells in random.permutation(8400)[:200].reshape(20, 10):
        box = [*random.uniform(200, 440, 2), *random.uniform(40, 100, 2)]
        rows[cells, :4] = box + random.normal(0, 1, (10, 4))
        rows[cells, random.integers(4, 84)] = random.uniform(0.3, 0.9, 10)
    return np.float32(rows.T[None])


def measure(scratch, declared, std, prefix):
    model = onnx.parser.parse_model(MODEL.format(input=declared))
    model.graph.initializer.append(onnx.numpy_helper.from_array(head(), "head"))
    onnx.save(model, path := scratch / "yolo.onnx")
    options = {"std": std, "resize": "letterbox", "decode": "yolov8", "overlap": 0.5}
    bundle = npufit.build(path, "cpu", scratch / "bundle", **options).bundle
    npufit.export(bundle, folder := scratch / "c")
    (folder / "skip.c").write_text(SKIP)
    with (folder / "CMakeLists.txt").open("a") as lists:
        lists.write(LISTS.format(source=Path(__file__).absolute().with_suffix(".cpp")))
    for words in (["-B", "build", prefix], ["--build", "build", "--target", "turns"]):
        subprocess.run(["cmake", *words], cwd=folder, check=True, capture_output=True)
    subprocess.run(["build/turns", declared], cwd=folder, check=True)


if __name__ == "__main__":
    for declared, std in (("float[1,3,640,640]", 255), ("uint8[1,640,640,3]", 1)):
        with tempfile.TemporaryDirectory() as scratch:
            prefix = f"-DONNXRUNTIME_ROOT={Path(sys.argv[1]).absolute()}"
            measure(Path(scratch), declared, std, prefix)
