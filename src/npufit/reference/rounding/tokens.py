"""The floor of a decoder's calls, from that of their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from npufit.runtime.cache import Cache, joined
from npufit.tensors.spec import Sample
from npufit.verdict.floor import Floor, TieTolerance


@dataclass(frozen=True)
class CallFloor:
    cache: Cache
    tokens: Floor
    # The tokens of each call, and each token's exact outputs.
    calls: Sequence[range]
    exact: Sequence[Sample]

    @property
    def precision(self) -> str:
        return self.tokens.precision

    def noise(self, draw: int, sample: int) -> Sample | None:
        noises = [self.tokens.noise(draw, token) for token in self.calls[sample]]
        return None if None in noises else joined(self.cache, [noise or {} for noise in noises])

    def ties(self, sample: int) -> TieTolerance:
        tokens = self.calls[sample]
        all_ties = [self.tokens.ties(token) for token in tokens]
        if any(ties.selections for ties in all_ties):  # the rows of several tokens do not join
            return TieTolerance() if all_ties[1:] else all_ties[0]
        ends = [
            joined(
                self.cache,
                [
                    self.exact[token] | {name: seen[end] for name, seen in ties.seen.items()}
                    for token, ties in zip(tokens, all_ties, strict=True)
                ],
            )
            for end in (0, 1)
        ]
        names = {name for ties in all_ties for name in ties.seen} & ends[0].keys()
        return TieTolerance({name: [end[name] for end in ends] for name in names})
