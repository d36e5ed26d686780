"""A TFLite file without what tf2onnx lacks: sparse weights, and MediaPipe's transposed convolution.

It runs in TensorFlow's worker, and imports nothing of npufit. The reference stays the user's file.
"""

import struct
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

_PLAIN_FILE = "plain.tflite"
_OPERATORS = schema.BuiltinOperator
_OWN_KERNELS = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
_TRANSPOSED = b"Convolution2DTransposeBias"
# As the C API numbers them, which a custom operator's options follow.
_PADDINGS = {1: schema.Padding.SAME, 2: schema.Padding.VALID}


def plain_file(file: str) -> str:
    """The file itself, or a copy in the working folder."""
    model = flatbuffer_utils.read_model(file)
    graph, codes = model.subgraphs[0], model.operatorCodes
    kinds = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in codes]
    sparse = [op for op in graph.operators if kinds[op.opcodeIndex] == _OPERATORS.DENSIFY]
    custom = [op for op in graph.operators if codes[op.opcodeIndex].customCode == _TRANSPOSED]
    if not sparse and not custom:
        return file
    for operator in custom:
        _make_standard(model, operator)
    if sparse:
        _make_dense(model, sparse)
    flatbuffer_utils.write_model(model, _PLAIN_FILE)
    return _PLAIN_FILE


def _make_dense(model: Any, sparse: list[Any]) -> None:
    """TFLite's own kernel unpacks the weights."""
    interpreter = tf.lite.Interpreter(
        model_content=flatbuffer_utils.convert_object_to_bytearray(model),
        experimental_op_resolver_type=_OWN_KERNELS,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    interpreter.invoke()
    graph = model.subgraphs[0]
    for operator in sparse:
        packed, dense = (graph.tensors[ends[0]] for ends in (operator.inputs, operator.outputs))
        dense.buffer = _buffer(model, interpreter.get_tensor(operator.outputs[0]))
        packed.sparsity, packed.buffer = None, dense.buffer  # tf2onnx reads unused tensors too
        graph.operators.remove(operator)


def _make_standard(model: Any, operator: Any) -> None:
    graph, (x, weights, bias) = model.subgraphs[0], operator.inputs
    options, sizes = schema.TransposeConvOptionsT(), schema.TensorT()
    padding, options.strideW, options.strideH = struct.unpack("<3i", bytes(operator.customOptions))
    options.padding = _PADDINGS[padding]
    result = graph.tensors[operator.outputs[0]]
    sizes.name, sizes.type, sizes.shape = result.name + b"/sizes", schema.TensorType.INT32, [4]
    sizes.buffer = _buffer(model, np.asarray(result.shape, np.int32))
    graph.tensors.append(sizes)
    operator.inputs, operator.customOptions = [len(graph.tensors) - 1, weights, x, bias], None
    operator.builtinOptionsType = schema.BuiltinOptions.TransposeConvOptions
    operator.builtinOptions = options
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = _OPERATORS.TRANSPOSE_CONV
    code.version = 3  # the first with a bias
    model.operatorCodes.append(code)
    operator.opcodeIndex = len(model.operatorCodes) - 1


def _buffer(model: Any, array: Any) -> int:
    buffer = schema.BufferT()
    buffer.data = np.frombuffer(array.tobytes(), np.uint8)
    model.buffers.append(buffer)
    return len(model.buffers) - 1
