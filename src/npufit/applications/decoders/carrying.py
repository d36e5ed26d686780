"""A decoder's step that gives its whole cache back, as a plain model with state would."""

import numpy as np
import onnx_ir as ir

from npufit.graph.edit import Editor
from npufit.graph.queries import name_of, static_shape
from npufit.runtime.cache import PAST, Cache, axis_of


def with_whole_cache(step: ir.Model, cache: Cache) -> ir.Model:
    """Each new slot is written into its cache, at the place that the length gives."""
    model = step.clone()
    graph, editor = model.graph, Editor(model)
    values = {name_of(value): value for value in (*graph.inputs, *graph.outputs)}
    for spec in cache.inputs:
        axis = axis_of(spec, PAST)
        is_read = spec.name in values and cache.length in values
        if axis is None or spec.name not in cache.pairs or not is_read:
            continue
        past, new = values[spec.name], values[cache.pairs[spec.name]]
        draft, behind = editor.draft(graph[-1]), len(static_shape(past) or ()) - axis - 1
        slots = np.arange(cache.max_length - 1).reshape(-1, *[1] * behind)
        whole = draft.op("Where", draft.op("Equal", values[cache.length], slots), new, past)
        draft.replace_output(new, whole)
    return model
