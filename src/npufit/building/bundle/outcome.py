"""What a build reports of its pieces."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from npufit.applications.application import Application
from npufit.backends.protocol import Compilation
from npufit.building.bundle.npu_share import true_operations
from npufit.building.bundle.pieces import Piece, domain_of
from npufit.codes import PLACE_NOT_MET
from npufit.graph.ending import findings_with_ends
from npufit.graph.lineage import origins
from npufit.results import BuildResult, Layers, fits
from npufit.runtime.manifest import REPORT
from npufit.transforms.placement.constraints import NPU

_T = TypeVar("_T")


def outcome(application: Application, pieces: Sequence[Piece], bundle: Path) -> BuildResult:
    """A piece that does not work is the last, and those after it are missing."""
    job, names, bests = pieces[0].job, application.names(), [piece.best for piece in pieces]
    findings = _once([*(best.findings for best in bests), application.findings()])
    unmet = job.options.placement.strict_placement and any(
        finding.code == PLACE_NOT_MET for finding in findings
    )
    too_lax = unmet or (job.options.placement.strict and not fits(findings))
    works = all(piece.built.part and piece.best.works for piece in pieces)
    notices = [[*p.job.notices, *p.best.notices, *p.job.reference.notices] for p in pieces]
    failed = [f"the build failed for {names[len(pieces) - 1]}"] * bool(names[1:] and not works)
    return BuildResult(
        ok=works and not too_lax and len(pieces) == len(names),
        target=job.target.profile.name,
        compiled=job.compiles,
        findings=findings_with_ends(findings, job.source.as_given.graph),
        layers=_layers([piece.built.layers for piece in pieces if piece.built.layers]),
        comparisons=tuple(
            replace(comparison, entry=name or None)
            for name, best in zip(names, bests, strict=False)
            for comparison in best.comparisons
        ),
        notices=_once([*notices, application.notices(), failed]),
        rewrites=_once(best.fitted.rewrites for best in bests),
        declined=_once(best.fitted.declined for best in bests),
        bundle=bundle,
        report=bundle / REPORT,
        int8=next((piece.int8 for piece in pieces if piece.int8), None),
        parts=tuple(part for piece in pieces for part in piece.built.placed),
        commands=() if job.compiles else tuple(c for piece in pieces for c in _commands(piece)),
        tuning=bests[0].plan.tuning,
        npu_share=_npu_share(pieces, application.calls()) if works and job.compiles else None,
        estimate=pieces[0].estimate if works else None,
        domain=domain_of(pieces),
    )


def _once(lists: Iterable[Iterable[_T]]) -> tuple[_T, ...]:
    """What a later list repeats of the earlier ones is left out."""
    made: list[_T] = []
    for own in lists:
        known = {*made}
        made += [item for item in own if item not in known]
    return tuple(made)


def _layers(counts: Sequence[Layers]) -> Layers | None:
    if counts[1:]:
        return Layers(sum(count.npu for count in counts), sum(count.cpu for count in counts))
    return counts[0] if counts else None


def _commands(piece: Piece) -> Iterator[str]:
    target = piece.job.target
    away = {placed.file for placed in piece.built.placed if placed.device != target.default_device}
    parts = [part for part in piece.built.parts if part.file not in away]
    return filter(None, (target.backend.command(part, target.settings) for part in parts))


def _on_cpu(built: Compilation) -> defaultdict[str, list[str]]:
    """The operators of the CPU layers at each node. A Transpose at a MatMul is not that MatMul."""
    layers = [
        (layer.nodes, layer.operator) for layer in built.compiled_layers if layer.device == "cpu"
    ]
    found = [(f.nodes, f.operator or "") for f in built.findings if f.verdict == "cpu"]
    operators = defaultdict(list)
    for names, operator in layers or found:
        for name in names:
            operators[name].append(operator)
    return operators


def _npu_share(pieces: Sequence[Piece], calls: Sequence[float]) -> float | None:
    if all(p.best.target.default_device != NPU for p in pieces):
        return None
    on_npu = total = 0.0
    for piece, times in zip(pieces, calls, strict=False):
        model, target = piece.best.fitted.model, piece.best.target
        off = _on_cpu(piece.built)
        operations = true_operations(model, piece.job.reference.samples[0])
        for node, count in zip(model.graph, operations, strict=True):
            layers = [operator for name in origins(node) for operator in off[name]]
            stays = target.device_of(node) == NPU and not any(
                node.op_type in layer for layer in layers
            )
            on_npu += times * count * stays
            total += times * count
    return on_npu / total if total else None
