"""A plan holds every decision of one build, and a trial is a plan with its outcome."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from npufit.backends.protocol import Int8Plan
from npufit.building.compiler.estimating import estimate_of
from npufit.building.compiler.judge import Judgement
from npufit.building.search.edge_check import EdgeCheck, EdgeFault
from npufit.building.search.engines import EngineChoice
from npufit.building.search.fitting import Fitted, Form
from npufit.codes import OWN_PART
from npufit.job.target import Target
from npufit.results import Comparison, Finding, Rewrite, weight
from npufit.runtime.domain import Domain
from npufit.timings import Estimate, Tuning
from npufit.verdict.comparisons import severity, worst_error


@dataclass(frozen=True)
class Plan:
    approximate: bool = False
    # Rewrites that are not made after all, each with the reason.
    declined: tuple[Rewrite, ...] = ()
    # Equal forms for places that the compiler refuses or builds wrongly.
    forms: tuple[Form, ...] = ()
    # Whether slow layers get the equal forms that the compiler's figures favour.
    fast_forms: bool = True
    # Nodes of the user's file that leave the chip's range, and so get a form that does not.
    out_of_range: tuple[str, ...] = ()
    # Whether the compiler's simulator is given edge samples too.
    builds_edges: bool = True
    # What the chip does not run. The placement follows from these.
    unsupported: tuple[Finding, ...] = ()
    # Whether the model's light end runs on the host, and from integers. None: as is usual.
    cuts_tail: bool | None = None
    integer_tail: bool | None = None
    # In addition to the user's.
    vendor_options: dict[str, object] = field(default_factory=dict)
    int8: Int8Plan = field(default_factory=Int8Plan)
    # Whether the compiler takes its time, for faster code.
    final_options: bool = False
    # On this machine, in place of the target's own.
    engine: EngineChoice | None = None
    # What to tell the user of these decisions.
    notices: tuple[str, ...] = field(default=(), compare=False)
    tuning: Tuning | None = field(default=None, compare=False)

    def noted(self, *notices: str) -> "Plan":
        return replace(self, notices=(*self.notices, *notices))

    def with_form(self, form: Form) -> "Plan":
        return replace(self, forms=(*self.forms, form))

    def with_on_cpu(self, reasons: Mapping[str, str]) -> "Plan":
        """`reasons` go by the nodes of the user's file."""
        moved = (Finding(OWN_PART, "refused", (name,), why) for name, why in reasons.items())
        return replace(self, unsupported=tuple(dict.fromkeys([*self.unsupported, *moved])))

    def differs_only_in_int8(self, other: "Plan") -> bool:
        """Or in what only makes it faster."""
        as_fast = replace(self, engine=other.engine, final_options=other.final_options)
        return replace(as_fast, int8=other.int8) == other


@dataclass(frozen=True, eq=False)
class Trial:
    plan: Plan
    # With the plan's placement, engine and vendor options.
    target: Target
    fitted: Fitted
    # The fitted ONNX, its own file last. Empty: it was not shown to be equal.
    files: Sequence[Path]
    findings: Sequence[Finding]
    notices: Sequence[str]
    comparisons: Sequence[Comparison]
    # What its bundle takes.
    domain: Domain
    # None: no compiler was asked.
    judgement: Judgement | None = None
    # The edge samples that it gets wrong. The domain keeps them out, or a finding names them.
    edge_faults: Sequence[EdgeFault] = ()
    edge_check: EdgeCheck | None = None

    def noted(self, *notices: str) -> "Trial":
        return replace(self, notices=(*self.notices, *notices))

    @property
    def built(self) -> Comparison | None:
        return next(iter(self.judgement.comparisons), None) if self.judgement else None

    @property
    def agrees(self) -> bool:
        made = self.judgement is None or self.built is not None
        return bool(self.files) and made and all(c.agrees for c in self.comparisons)

    @property
    def refusals(self) -> int:
        return sum(f.verdict == "refused" for f in self.findings) if self.judgement else 0

    @property
    def works(self) -> bool:
        return self.agrees and not self.refusals

    @property
    def error(self) -> float:
        return worst_error(self.built) if self.built else math.inf

    @property
    def severity(self) -> float:
        return severity(self.built) if self.built else math.inf

    @property
    def score(self) -> tuple[bool, bool, list[int], int, int]:
        """Lower is better."""
        failures = weight(f for f in self.findings if f.verdict in ("refused", "wrong"))
        risks = sum(finding.verdict == "risk" for finding in self.findings)
        return not self.files, not self.built, failures, risks, self.cpu_layers

    @property
    def ordinary_faults(self) -> int:
        return sum(fault.edge.ordinary for fault in self.edge_faults)

    @cached_property
    def estimate(self) -> Estimate | None:
        made, kept = self.judgement, self.plan.int8.kept
        return estimate_of(made.model, made.compilation, self.target, kept) if made else None

    @property
    def cost(self) -> float:
        """The seconds of one call, by the compiler's figures or else by the profile's."""
        return (self.estimate or self.target.profile.cost.estimate(self.fitted.model.graph)).seconds

    @property
    def has_compiler_times(self) -> bool:
        """Whether `cost` rests on figures from an NPU's compiler."""
        return bool(self.estimate and any(own.source == "compiler" for own in self.estimate.layers))

    def is_slower_than(self, other: "Trial") -> bool:
        """Only where both were compiled for an NPU."""
        return bool(self.estimate and other.estimate) and self.cost > other.cost

    @property
    def cpu_layers(self) -> int:
        layers = self.judgement and self.judgement.compilation.layers
        return layers.cpu if layers else 0

    def __str__(self) -> str:
        if not self.built and not self.agrees:
            return "the compiler refuses it" if self.judgement else "the fitted model differs"
        if not self.agrees:
            return f"it differs, with an error of {self.error:.2g}"
        return "the chip refuses a part of it" if self.refusals else "it agrees"
