import onnx
import onnx_ir as ir
from onnxruntime.quantization.onnx_model import ONNXModel

from npufit.graph.io import to_proto
from npufit.graph.lineage import make_names_unique
from npufit.transforms.quantization import indexed_model
from npufit.transforms.quantization.layers import integer_nodes, tensors_of
from npufit.transforms.quantization.qdq import to_qdq

from graphs import of


def test_the_quantizer_writes_the_same_as_without_an_index(monkeypatch):
    """With shared weights, a tensor that is read twice, and Relus that go, one at the output."""
    body = """a = Conv(x, w, b) r = Relu(a) p = MaxPool<kernel_shape = [1, 1]>(r) c = Conv(p, w, b)
              s = Mul(c, c) t = Add(s, r) d = Conv(t, v) y = Relu(d)"""
    proto = of(body, w=(16, 16, 1, 1), v=(16, 16, 1, 1), b=(16,))
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
    make_names_unique(model)
    nodes = integer_nodes(model.graph)
    ranges = {tensor.name: (-1.0 * (tensor.name not in "rpy"), 3.0) for tensor in tensors_of(nodes)}
    indexed = to_proto(to_qdq(model, nodes, ranges))
    monkeypatch.setattr(indexed_model, "IndexedModel", ONNXModel)
    assert indexed == to_proto(to_qdq(model, nodes, ranges))
    assert "Relu" not in [node.op_type for node in indexed.graph.node]
