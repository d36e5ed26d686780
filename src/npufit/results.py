"""What the commands return. Field names are the JSON keys."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Union

from npufit.bounds import Bounds
from npufit.kinds import Engine, Ran, Task
from npufit.listings import ExplainResult, ExportResult, RuntimeResult, SdkResult, TargetsResult
from npufit.timings import BenchResult, Estimate, Tuning

if TYPE_CHECKING:
    from npufit.tensors.raw import Quantization
    from npufit.tensors.spec import Sample

Verdict = Literal["cpu", "refused", "wrong", "risk", "slow", "unknown"]
Int8Form = Literal["standard", "inputs", "inputs, depthwise in floats", "weights"]
Objection = Literal["cost", "compiler", "comparison"]
Actor = Literal["compiler", "simulator"]
Subject = Literal["fitted", "built", "other"]
LayerStatus = Literal["agrees", "noise", "inherits", "fault"]
Cause = Literal[
    "input layout",
    "RGB/BGR",
    "normalised twice",
    "not normalised",
    "other input",
    "saturation",
    "overflow",
    "nan",
    "shape",
    "order",
    "scale",
    "compiler",
]

# How bad each verdict is. One of a worse kind outweighs many of a milder one.
SEVERITY: dict[Verdict, int] = {
    "unknown": 0,
    "slow": 0,
    "risk": 1,
    "cpu": 2,
    "refused": 3,
    "wrong": 4,
}


@dataclass(frozen=True)
class Symptom:
    """How a toolchain failed. A part of the model that fails in the same way has an equal one."""

    actor: Actor
    # What it said, without the names and numbers that change with the part.
    words: str
    # The operator of a CPU layer that the compiler added itself.
    added_layer: str | None = None

    @classmethod
    def of(cls, said: str, actor: Actor = "compiler") -> Symptom:
        return cls(actor, re.sub(r"'[^']*'|0x\w+|[\d.,e+-]*\d", "", said))


@dataclass(frozen=True)
class Finding:
    """Something that does not fit, at nodes of the user's own file (none: the whole model)."""

    code: str
    verdict: Verdict
    nodes: tuple[str, ...]
    message: str
    fix: str | None = None
    operator: str | None = None
    source: Literal["profile", "compiler", "simulator", "onnxruntime"] = "profile"
    # For shrinking. It is no JSON key.
    symptom: Symptom | None = field(default=None, repr=False)
    # The command that makes the `fix`, such as "fix" or "build --approximate".
    fixed_by: str | None = None

    def with_fix(self, command: str, action: str) -> Finding:
        return replace(self, fix=f"`npufit {command}` {action}", fixed_by=command)


def fits(findings: Iterable[Finding]) -> bool:
    return all(finding.verdict in ("risk", "slow", "unknown") for finding in findings)


def weight(findings: Iterable[Finding]) -> list[int]:
    """Orders sets of findings, the milder first."""
    return sorted((SEVERITY[finding.verdict] for finding in findings), reverse=True)


@dataclass(frozen=True)
class Cost:
    operations: int
    bytes: int
    cpu_round_trips: int
    seconds: float
    source: Literal["estimate"] = "estimate"


@dataclass(frozen=True)
class Rewrite:
    """`error` is on its own subgraph, over `valid_range` where an approximation has one."""

    code: str
    nodes: tuple[str, ...]
    description: str
    cures: Verdict
    exact: bool
    valid_range: tuple[float, float] | None
    error: float | None
    cost_before: Cost
    cost_after: Cost
    # Why it was not made after all.
    declined: Objection | None = None


@dataclass(frozen=True)
class OutputComparison:
    """`error` is relative to the range; for integers it is the share of values that differ."""

    name: str
    agrees: bool
    error: float | None
    detail: str | None = None
    # In int8, for class scores: the share of samples with the original's top class.
    top1_agreement: float | None = None
    task: Task | None = None
    # Whether rounding explains the error, and the error as a multiple of the rounding floor.
    same_function: bool | None = None
    over_floor: float | None = None
    # How much of its meaning is lost, how much may be, and what those two numbers measure.
    loss: float | None = None
    limit: float | None = None
    measure: str | None = None
    # Why it does not agree.
    reason: str | None = None
    # On how many samples `top1_agreement` was counted, and the low end of its 95% interval.
    top1_samples: int | None = None
    top1_at_least: float | None = None
    same_shape: bool = True


@dataclass(frozen=True)
class Comparison:
    agrees: bool
    subject: Subject
    engine: Engine
    tolerance: float
    samples: int
    outputs: tuple[OutputComparison, ...]
    ran: Ran = "none"
    # In a bundle of several entries, which one it is of.
    entry: str | None = None
    # Whether the samples are steps, in which each side fed on its own state.
    streamed: bool = False
    # Whether `tolerance` took the place of the tasks' limits.
    bounded: bool = False
    # In int8: how many of the samples that it was calibrated on were compared too.
    screened: int = 0


@dataclass(frozen=True)
class TaskMetric:
    """The task's own metric against `--labels`: of the original, and of the model under test."""

    output: str
    metric: Literal["top-1", "character error rate", "mAP", "mIoU"]
    before: float
    after: float
    samples: int


@dataclass(frozen=True)
class Layers:
    """Counted in the compiler's layer table, without its input and output rows."""

    npu: int
    cpu: int
    # The compiler's own estimate for the NPU's layers, where it gives one.
    estimated_npu_seconds: float | None = None


@dataclass(frozen=True)
class Placed:
    """A part of a bundle, and the user's nodes in it."""

    file: str
    engine: str
    device: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Kept:
    """Nodes that stay in a higher precision. `operations` is their share of the model's."""

    nodes: tuple[str, ...]
    reason: Literal["mixed ranges", "sensitive", "speed"]
    precision: str
    operations: float


@dataclass(frozen=True)
class Int8Try:
    """One quantization that was tried, and the guard's error for it."""

    method: str
    kept_nodes: int
    error: float | None
    form: Int8Form = "standard"
    # Of one call on an NPU, by the estimate.
    estimated_seconds: float | None = None


@dataclass(frozen=True)
class Int8:
    method: str
    calibration_samples: int
    kept: tuple[Kept, ...]
    tried: tuple[Int8Try, ...]
    # What is rounded. "weights" has no method and no samples.
    form: Int8Form = "standard"


@dataclass(frozen=True)
class CheckResult:
    ok: bool
    target: str
    compiled: bool
    findings: tuple[Finding, ...]
    layers: Layers | None
    comparisons: tuple[Comparison, ...]
    notices: tuple[str, ...]


@dataclass(frozen=True)
class FixResult(CheckResult):
    rewrites: tuple[Rewrite, ...]
    declined: tuple[Rewrite, ...]
    output: Path | None


@dataclass(frozen=True)
class BuildResult(CheckResult):
    rewrites: tuple[Rewrite, ...]
    declined: tuple[Rewrite, ...]
    bundle: Path | None
    report: Path
    int8: Int8 | None = None
    # Empty: it is one part, on the target.
    parts: tuple[Placed, ...] = ()
    # Without the compiler: what compiles the parts, from the bundle's folder.
    commands: tuple[str, ...] = ()
    tuning: Tuning | None = None
    # Whether the bundle agrees and was executed as it ships; and why not, if it was written.
    verified: bool = False
    unverified_because: str | None = None
    metrics: tuple[TaskMetric, ...] = ()
    # Of the model's operations, the share that runs on the NPU. None: the target has none.
    npu_share: float | None = None
    # Of a bundle with several entries, the first.
    estimate: Estimate | None = None
    # For each input, what the bundle needs of its values. It refuses others when it is called.
    domain: dict[str, Bounds] = field(default_factory=dict)


@dataclass(frozen=True)
class QuantizeResult:
    ok: bool
    findings: tuple[Finding, ...]
    comparisons: tuple[Comparison, ...]
    notices: tuple[str, ...]
    # None: the model came with its scales.
    int8: Int8 | None
    output: Path | None
    metrics: tuple[TaskMetric, ...] = ()


@dataclass(frozen=True)
class StripResult:
    ok: bool
    inputs: dict[str, Quantization]
    outputs: dict[str, Quantization]
    findings: tuple[Finding, ...]
    comparisons: tuple[Comparison, ...]
    notices: tuple[str, ...]
    # The model, its scales and its C header. None: nothing could be stripped.
    output: Path | None
    scales: Path | None
    header: Path | None


@dataclass(frozen=True)
class RunResult:
    ok: bool
    engine: Engine
    samples: int
    outputs: Sample = field(repr=False)
    output: Path | None
    notices: tuple[str, ...]
    dump: Path | None = None


@dataclass(frozen=True)
class PredictResult:
    """`ok` is false if a picture could not be done. Its result then has an `error`."""

    ok: bool
    results: tuple[dict[str, Any], ...]
    drawn: Path | None
    notices: tuple[str, ...]

    @property
    def errors(self) -> list[str]:
        return [result["error"] for result in self.results if "error" in result]


@dataclass(frozen=True)
class Layer:
    """A tensor of the original and its counterpart. An error of None is past measuring."""

    node: str
    tensor: str
    operator: str
    status: LayerStatus
    error: float | None
    # What is left of it when the layer is given the other run's own inputs.
    own_error: float | None
    other: str
    layout: str | None = None


@dataclass(frozen=True)
class Fault:
    """`nodes` are all those that the data cannot tell apart, and `node` the likeliest."""

    node: str
    tensor: str
    operator: str
    nodes: tuple[str, ...]
    error: float | None
    cause: Cause | None = None
    explanation: str | None = None


@dataclass(frozen=True)
class DiffResult:
    ok: bool
    other: str
    precision: str
    first: Fault | None
    layers: tuple[Layer, ...]
    # The original's tensors, and the other's, that have no counterpart.
    unmatched: tuple[str, ...]
    unmatched_other: tuple[str, ...]
    findings: tuple[Finding, ...]
    comparisons: tuple[Comparison, ...]
    notices: tuple[str, ...]
    report: Path | None = None
    metrics: tuple[TaskMetric, ...] = ()


@dataclass(frozen=True)
class ReduceResult:
    ok: bool
    target: str
    findings: tuple[Finding, ...]
    nodes_before: int
    nodes: tuple[str, ...]
    compiles: int
    random_weights: bool
    output: Path
    inputs: Path
    script: Path
    notices: tuple[str, ...]


@dataclass(frozen=True)
class VerifyResult:
    ok: bool
    target: str
    comparisons: tuple[Comparison, ...]
    notices: tuple[str, ...]
    verified: bool = False
    # After a difference on a board: its first wrong layer, and the folder of all its layers.
    first: Fault | None = None
    dump: Path | None = None


@dataclass(frozen=True)
class AllTargetsResult(CheckResult):
    targets: tuple[CheckResult, ...]


@dataclass(frozen=True)
class ProbeResult:
    ok: bool
    target: str
    output: Path
    operators: int
    # Those that the written profile states, as they differ from the one it inherits.
    changed: tuple[str, ...]


@dataclass(frozen=True)
class SweepRow:
    model: str
    target: str
    precision: str
    ok: bool = False
    verified: bool = False
    layers: Layers | None = None
    # Paths from the sweep's folder.
    bundle: str | None = None
    report: str | None = None
    # Of the worst output: its error, and what it loses of its meaning, in words.
    error: float | None = None
    accuracy: str | None = None
    estimated_seconds: float | None = None
    message: str = "not built yet"
    worker: str | None = None


@dataclass(frozen=True)
class SweepResult:
    ok: bool
    rows: tuple[SweepRow, ...]
    output: Path
    report: Path
    notices: tuple[str, ...]


Outcome = Union[
    BenchResult,
    CheckResult,
    DiffResult,
    ProbeResult,
    QuantizeResult,
    ReduceResult,
    RunResult,
    StripResult,
    VerifyResult,
]
Result = Union[
    Outcome, PredictResult, ExplainResult, TargetsResult, SdkResult, RuntimeResult, ExportResult
]
