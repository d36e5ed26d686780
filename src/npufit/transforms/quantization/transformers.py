"""The equal forms in which a transformer rounds better."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from npufit.graph.work import count_operations
from npufit.tensors.spec import Sample
from npufit.transforms.quantization.loud_neurons import split_loud_neurons
from npufit.transforms.quantization.rotation import rotate_streams
from npufit.transforms.quantization.spelled_norms import join_layer_norms

_SAMPLES = 4
_ROTATED = "the tensors between a transformer's blocks were rotated, so that they round better"
_SPLIT = "a few very loud neurons got a branch of their own, so that the others round better"


@dataclass(frozen=True)
class Eased:
    notices: tuple[str, ...] = ()
    # As a share of the operations before.
    more_work: float = 0.0


def ease_outliers(model: ir.Model, samples: Sequence[Sample]) -> Eased:
    join_layer_norms(model)
    before = count_operations(model.graph)
    notices = [_ROTATED] * rotate_streams(model, samples[:_SAMPLES])
    notices += [_SPLIT] * split_loud_neurons(model, samples[:_SAMPLES])
    return Eased(tuple(notices), count_operations(model.graph) / before - 1 if notices else 0.0)
