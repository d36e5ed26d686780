"""Einsum as Transpose, ReduceSum, Mul and MatMul."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need_shape
from npufit.graph.edit import Draft
from npufit.graph.queries import attribute, given

# Stand for the axes under an ellipsis; an equation itself has letters only.
_SPARE = "0123456789"


@dataclass(frozen=True)
class _Term:
    value: ir.Value
    labels: str

    def sizes(self, labels: str) -> list[int]:
        return [need_shape(self.value)[self.labels.index(label)] for label in labels]


def einsum(new: Draft) -> ir.Value:
    terms, output = _parse(new.node)
    sizes: dict[str, int] = {}
    for term in terms:
        for label, size in zip(term.labels, need_shape(term.value), strict=True):
            sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
    result, *rest = (_diagonal(new, _broadcast(new, term, sizes)) for term in terms)
    while rest:
        other = rest.pop(0)
        result = _product(new, result, other, output + "".join(t.labels for t in rest))
    return _arranged(new, _summed(new, result, output), output)


def _parse(node: ir.Node) -> tuple[list[_Term], str]:
    left, arrow, output = attribute(node, "equation").replace(" ", "").partition("->")
    terms, hidden = [], ""
    for value, labels in zip(given(node.inputs), left.split(","), strict=True):
        count = len(need_shape(value)) - len(labels.replace("...", ""))
        own = _SPARE[len(_SPARE) - count :]
        hidden = max(hidden, own, key=len)
        terms.append(_Term(value, labels.replace("...", own)))
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    return terms, output.replace("...", hidden)


def _broadcast(new: Draft, term: _Term, sizes: dict[str, int]) -> _Term:
    shape = tuple(sizes[label] for label in term.labels)
    whole = shape == need_shape(term.value)
    return term if whole else _Term(new.op("Expand", term.value, shape), term.labels)


def _diagonal(new: Draft, term: _Term) -> _Term:
    """A label that stands twice picks the places where both indices are the same."""
    labels = "".join(dict.fromkeys(term.labels))
    if labels == term.labels:
        return term
    shape = need_shape(term.value)
    places = np.einsum(
        np.arange(math.prod(shape)).reshape(shape),
        [labels.index(label) for label in term.labels],
        list(range(len(labels))),
    )
    return _Term(new.op("Gather", new.op("Reshape", term.value, [-1]), places.copy()), labels)


def _summed(new: Draft, term: _Term, needed: str) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    kept = "".join(label for label in term.labels if label in needed)
    return _Term(new.op("ReduceSum", term.value, axes, keepdims=0), kept)


def _arranged(new: Draft, term: _Term, labels: str, shape: list[int] | None = None) -> ir.Value:
    value = term.value
    if labels != term.labels:
        value = new.op("Transpose", value, perm=[term.labels.index(label) for label in labels])
    return value if shape in (None, list(need_shape(value))) else new.op("Reshape", value, shape)


def _product(new: Draft, a: _Term, b: _Term, needed: str) -> _Term:
    a, b = _summed(new, a, needed + b.labels), _summed(new, b, needed + a.labels)
    batch = "".join(label for label in a.labels if label in b.labels and label in needed)
    inner = "".join(label for label in a.labels if label not in needed)
    rows = "".join(label for label in a.labels if label not in b.labels)
    columns = "".join(label for label in b.labels if label not in a.labels)
    outer, depth = a.sizes(batch), math.prod(a.sizes(inner))
    left = _arranged(new, a, batch + rows + inner, [*outer, math.prod(a.sizes(rows)), depth])
    right = _arranged(new, b, batch + inner + columns, [*outer, depth, math.prod(b.sizes(columns))])
    labels = batch + rows + columns
    product = _Term(new.op("MatMul" if inner else "Mul", left, right), labels)
    return _Term(_arranged(new, product, labels, outer + a.sizes(rows) + b.sizes(columns)), labels)
