"""Sequences: the character error rate."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

from npufit.errors import NpufitError
from npufit.reference.labels.metric import Metric, Row, library
from npufit.results import TaskMetric
from npufit.tensors.spec import Sample
from npufit.verdict.meaning import Meaning
from npufit.verdict.reading import tokens

_TOKENS = re.compile(r"\s*(\d{1,6}(\s+|$))*")
# Without an alphabet each token stands as one character, from a range that has no spaces.
_FIRST_CHARACTER, _CHARACTERS = 0x10000, 0x100000
_UNKNOWN = "\N{REPLACEMENT CHARACTER}"


class CharacterErrors(Metric):
    def __init__(
        self,
        output: str,
        meanings: Mapping[str, Meaning],
        notices: list[str],
        texts: Collection[str],
        alphabet: Sequence[str],
    ) -> None:
        super().__init__(output, meanings, notices)
        self._jiwer = library("jiwer")
        # CTC's first token is the blank, and PaddleOCR adds a space after the last.
        spelling = ["", *alphabet, " "] if self.meaning.ctc else alphabet
        self._alphabet = dict(enumerate(spelling)) if alphabet else {}
        if not any(map(str.strip, texts)):
            raise NpufitError("each text in --labels is empty. Write what each sample says.")
        if alphabet:
            known = _normal("".join(spelling))
            if strange := sorted({*_normal("".join(texts))} - {*known}):
                some = "".join(strange[:20])
                notices.append(f"the labels hold characters that the model cannot write: {some!r}")
        elif wrong := [text for text in texts if not _TOKENS.fullmatch(text)]:
            raise NpufitError(
                f"--labels has the text {wrong[0][:40]!r}, and the model does not say which "
                "character each token is. Give token numbers with spaces between them, or put the "
                'characters in the ONNX metadata "character", one a line.'
            )

    def _spelt(self, numbers: Iterable[int]) -> str:
        if not self._alphabet:
            return "".join(chr(_FIRST_CHARACTER + number % _CHARACTERS) for number in numbers)
        return _normal("".join(self._alphabet.get(number, _UNKNOWN) for number in numbers))

    def answers(self, outputs: Sample) -> list[str]:
        return [self._spelt(row) for row in tokens(self.meaning, outputs[self.output])] or [""]

    def score(self, rows: Iterable[Row]) -> TaskMetric:
        texts, before, after, *_ = zip(*rows, strict=True)
        truths = [_normal(t) if self._alphabet else self._spelt(map(int, t.split())) for t in texts]
        # Insertions can take the rate past 1.
        first, second = (min(float(self._jiwer.cer(truths, [*p])), 1.0) for p in (before, after))
        return TaskMetric(self.output, "character error rate", first, second, len(truths))


def _normal(text: str) -> str:
    return unicodedata.normalize("NFC", text)
