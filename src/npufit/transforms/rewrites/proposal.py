"""A rule's draft, beside the nodes that it would replace."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from npufit.graph.cut import free_inputs, upstream
from npufit.graph.queries import is_constant
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import Rule


@dataclass(frozen=True)
class Proposal:
    rule: Rule
    attempt: Attempt
    # Old tensors, and the new ones that stand for them.
    results: Mapping[ir.Value, ir.Value]

    @classmethod
    def written(cls, rule: Rule, attempt: Attempt) -> "Proposal":
        """Raises Declined."""
        made = rule.write(attempt)
        results = {attempt.node.outputs[0]: made} if isinstance(made, ir.Value) else made
        attempt.drop_unread(results.values())
        return cls(rule, attempt, results)

    @cached_property
    def old_nodes(self) -> list[ir.Node]:
        """All between what the draft reads and what it replaces."""
        return upstream(self.results, stop=set(self._draft_reads))

    @cached_property
    def inputs(self) -> list[ir.Value]:
        return list(dict.fromkeys([*self._draft_reads, *free_inputs(self.old_nodes)]))

    @cached_property
    def _draft_reads(self) -> list[ir.Value]:
        drafted = set(self.attempt.nodes)
        kept = [new for new in self.results.values() if new.producer() not in drafted]
        return [*free_inputs(self.attempt.nodes), *(new for new in kept if not is_constant(new))]

    @cached_property
    def removed_nodes(self) -> list[ir.Node]:
        """The old nodes that nothing else needs."""
        removed: dict[ir.Node, None] = {}
        for node in reversed(self.old_nodes):
            outputs = [value for value in node.outputs if value not in self.results]
            readers = [r for value in outputs for r in value.consumers() if r.graph is node.graph]
            if all(reader in removed for reader in readers) and not any(
                value.is_graph_output() for value in outputs
            ):
                removed[node] = None
        return list(removed)
