"""onnxruntime's quantizer walks the whole graph for each tensor that it renames. This does not."""

from collections import defaultdict
from collections.abc import Iterable

import onnx
from onnxruntime.quantization.onnx_model import ONNXModel


class IndexedModel(ONNXModel):  # type: ignore[misc]
    """It knows the model's own nodes. The quantizer renames no tensor at a node that it added."""

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(model)
        self._readers = defaultdict(list, super().input_name_to_nodes())
        self._makers = super().output_name_to_node()

    def input_name_to_nodes(self) -> dict[str, list[onnx.NodeProto]]:
        return self._readers

    def replace_input_of_all_nodes(self, old: str, new: str) -> None:
        for node in self._readers.pop(old, []):
            self.replace_node_input(node, old, new)
            self._readers[new].append(node)

    def replace_output_of_all_nodes(self, old: str, new: str) -> None:
        if (node := self._makers.pop(old, None)) is not None:
            self.replace_node_output(node, old, new)
            self._makers[new] = node

    def remove_nodes(self, nodes: Iterable[onnx.NodeProto]) -> None:
        names, own = {node.name for node in nodes}, self.nodes()
        for place in reversed([place for place, node in enumerate(own) if node.name in names]):
            del own[place]
