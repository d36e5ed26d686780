"""Another run against the original, layer by layer, as the result of `diff`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from npufit import progress
from npufit.diagnose.alignment import Alignment
from npufit.diagnose.causes import fault_of
from npufit.diagnose.counterparts import Counterpart
from npufit.errors import NpufitError
from npufit.graph.queries import name_of
from npufit.importing.source import Source
from npufit.reference.inner_tensors import Noise, evident_precision
from npufit.reference.reference import Reference
from npufit.results import Comparison, DiffResult
from npufit.tensors.compare import Answer
from npufit.verdict.comparisons import is_another_function

# fp32 arithmetic leaves a layer's own error below this. A run with more in many layers is fp16.
_FP32_ROUNDING, _MANY_LAYERS, _FEWEST_LAYERS = 2e-5, 0.1, 3


_UNSEEN = (
    "rounding does not explain the outputs, yet no matched layer is wrong by itself on the sample "
    "that was followed; look among the tensors that were not matched"
)


def compare_layers(
    source: Source,
    reference: Reference,
    other: Counterpart,
    label: str,
    precision: str | None,
    *,
    fault_is_known: bool = False,
) -> DiffResult:
    """With `fault_is_known`, another search has found one, so rounding is not blamed."""
    model, sample = source.simplified, reference.samples[other.index]
    align = partial(Alignment, model, sample, other.dump.records, verbatim=other.verbatim)
    progress.step("comparing layer by layer")
    known = precision or other.dump.precision or evident_precision(other.dump.records)
    aligned = align(reference.noise(known)) if known else _in_fp16_or_fp32(align, reference)
    outputs = {name_of(value) for value in model.graph.outputs}
    noise = aligned.noise
    first = fault_of(model, aligned.first, noise) if aligned.first else None
    # An output that differs for no known cause shows nothing if all else went unmatched.
    hollow = all(layer.status == "fault" and layer.tensor in outputs for layer in aligned.layers)
    if not aligned.layers or (
        hollow and aligned.unused and aligned.unmatched and first and first.cause in (None, "shape")
    ):
        raise NpufitError(
            f"no tensor of {label} matches one of {source.name}, by name or by its values, so "
            "nothing can be compared. Check that it was made from this model and this sample."
        )
    dumped = {name_of(v): array for v, array in aligned.matched.items() if v.name in outputs}
    comparisons = _compare(reference, other, dumped, noise.precision)
    agrees = all(comparison.agrees for comparison in comparisons)
    if first and comparisons and agrees and reference.quantized and not precision:
        # Two engines round such a model's values to neighbouring steps.
        aligned = align(noise := reference.noise("int8"))
        first = fault_of(model, aligned.first, noise) if aligned.first else None
    if not first and any(map(is_another_function, comparisons)):
        aligned = align(replace(noise, strict=True))
        first = fault_of(model, aligned.first, noise) if aligned.first else None
    notices = [*source.notices, *other.notices, *reference.notices]
    if not first and any(map(is_another_function, comparisons)):
        notices.append(_UNSEEN)
    elif not first and not agrees and not fault_is_known:
        notices.append(_build_up(aligned))
    if not comparisons:
        notices.append("none of the model's outputs is among the matched tensors")
    return DiffResult(
        ok=agrees and not first,
        other=label,
        precision=noise.precision,
        first=first,
        layers=tuple(aligned.layers),
        unmatched=tuple(aligned.unmatched),
        unmatched_other=tuple(aligned.unused),
        findings=(),
        comparisons=comparisons,
        notices=tuple(notices),
    )


def _in_fp16_or_fp32(align: Callable[[Noise], Alignment], reference: Reference) -> Alignment:
    coarse = align(reference.noise("fp16"))
    errors = [layer.own_error or 0.0 for layer in coarse.layers if layer.status != "fault"]
    rounded = sum(error > _FP32_ROUNDING for error in errors)
    is_fp16 = rounded >= max(_FEWEST_LAYERS, _MANY_LAYERS * len(errors))
    return coarse if is_fp16 else align(reference.noise("fp32"))


def _compare(
    reference: Reference, other: Counterpart, dumped: Mapping[str, Any], precision: str
) -> tuple[Comparison, ...]:
    results = other.results or [dict(dumped)]
    if not results[0]:
        return ()
    answers = [
        Answer({name: answer.outputs[name] for name in result}, answer.decisions)
        for answer, result in zip(reference.answers, results, strict=False)
    ]
    shared = replace(reference, answers=answers)
    return (shared.compare(results, other.engine, precision, "other", other.ran),)


def _build_up(aligned: Alignment) -> str:
    worst = max(aligned.layers, key=lambda layer: layer.own_error or 0.0)
    return (
        f"no layer is at fault: {aligned.noise.precision} rounding adds up, most at "
        f"{worst.node!r} (own error {worst.own_error or 0:.2g}); the model needs a higher precision"
    )
