"""`npufit explain`."""

from npufit.errors import NpufitError
from npufit.listings import ExplainResult
from npufit.transforms.rewrites.driver import all_codes


def explain(code: str | None = None) -> ExplainResult:
    """What a finding's or a rule's code means; without a code, all of them."""
    known = all_codes()
    if code is None:
        return ExplainResult(True, tuple(known.values()))
    if code.upper() not in known:
        raise NpufitError(f"there is no code {code!r}. `npufit explain` lists them.")
    return ExplainResult(True, (known[code.upper()],))
