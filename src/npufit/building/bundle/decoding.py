"""The tail in a bundle, with its shortcut past what the host need not compute for a result."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from npufit.applications.application import Application
from npufit.building.bundle.pieces import Piece
from npufit.decoding.tracing import program_of
from npufit.graph.queries import name_of
from npufit.graph.stepwise import compute, feed
from npufit.runtime.decoder import Decoder, Program
from npufit.runtime.program import Decoding
from npufit.tensors.spec import Sample
from npufit.transforms.placement.constraints import CPU


def write_decoder(
    folder: Path, application: Application, pieces: Sequence[Piece]
) -> Decoding | None:
    reference = next(iter(application.references().values()))
    if (decoder := reference.decoder) is None:
        return None
    if len(pieces) == 1 and reference.samples is pieces[0].job.reference.samples:
        decoder = replace(
            decoder, tail=replace(decoder.tail, shortcut=_shortcut(decoder, pieces[0]))
        )
    decoder.write(folder)
    return decoder.decoding


def described(decoding: Decoding) -> str:
    limits = f" with --threshold {decoding.threshold:g}" * (decoding.task != "text")
    limits += f" --overlap {decoding.overlap:g}" * (decoding.task == "detections")
    return f"`npufit predict` decodes the outputs as {decoding.family}{limits}"


def _shortcut(decoder: Decoder, piece: Piece) -> Program | None:
    """It reads what the NPU gives: integers, or the tensors before a last part for the CPU."""
    built, parts, model = piece.built, piece.built.parts, piece.best.fitted.model
    ends_on_the_cpu = len(parts) > 1 and built.placed[-1].device == CPU
    if decoder.tail.program is None or not (ends_on_the_cpu or built.raw_outputs):
        return None
    tail = ir.from_proto(onnx.load_from_string(decoder.graph))
    for skips in range(ends_on_the_cpu, -1, -1):
        made = {spec.name for part in parts[: len(parts) - skips] for spec in part.outputs}
        program = program_of(tail, model, made)
        if program and made.issuperset(program.tensors):
            own = replace(
                decoder, tail=replace(decoder.tail, shortcut=replace(program, skips=skips))
            )
            return (
                own.tail.shortcut if _is_right(own, model, piece.job.reference.samples[0]) else None
            )
    return None


def _is_right(decoder: Decoder, model: ir.Model, sample: Sample) -> bool:
    assert decoder.tail.shortcut is not None
    values = ir.convenience.create_value_mapping(model.graph)
    wanted = [values[name] for name in (*decoder.tail.inputs, *decoder.tail.shortcut.tensors)]
    tensors = {name_of(v): a for v, a in compute(model, wanted, feed(model.graph, sample)).items()}
    return decoder.agrees_with_graph(tensors, tensors)
