"""A model in a bare engine, as a function from a sample to its outputs."""

from functools import partial

import onnxruntime
import openvino


def in_onnxruntime(path, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return partial(onnxruntime.InferenceSession(path, options).run, None)


def in_openvino(model, threads=1):
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda sample: request.infer(sample, share_inputs=True, share_outputs=True).to_tuple()
