"""A model's bytes in pieces. Serializing it whole copies its weights several times."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

_GRAPH, _WEIGHTS = onnx.ModelProto.GRAPH_FIELD_NUMBER, onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_LENGTH_DELIMITED = 2


def in_pieces(model: ir.Model) -> list[bytes]:
    """Joined, they are the bytes that protobuf writes for the whole model."""
    values = model.graph.initializers.values()
    tensors = {v: v.const_value for v in values if v.const_value is not None}
    weights, nothing = list[bytes](), ir.tensor([], ir.DataType.FLOAT)
    try:
        for value, tensor in tensors.items():
            tensor.name, value.const_value = value.name, nothing
            weights += _field(_WEIGHTS, [ir.serde.serialize_tensor(tensor).SerializeToString()])
        proto = ir.serde.serialize_model(model)
    finally:
        for value, tensor in tensors.items():
            value.const_value = tensor
    return _with(proto, _GRAPH, _field(_GRAPH, _with(proto.graph, _WEIGHTS, weights)))


def _with(message: Message, number: int, pieces: Sequence[bytes]) -> list[bytes]:
    """`pieces` take the place of that field. Fields are written in the order of their numbers."""
    before: dict[str, Any] = {}
    after: dict[str, Any] = {}
    for field, value in message.ListFields():
        if field.number != number:
            (before if field.number < number else after)[field.name] = value
    head, tail = (type(message)(**fields).SerializeToString() for fields in (before, after))
    return [head, *pieces, tail]


def _field(number: int, pieces: Sequence[bytes]) -> list[bytes]:
    return [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(sum(map(len, pieces))), *pieces]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
