"""What a bundle needs of its inputs, as lines of text."""

from rich.text import Text

from npufit.report.cells import printable
from npufit.runtime.domain import Domain


def domain_lines(domain: Domain) -> list[Text]:
    return [
        Text.assemble(("domain ", "bold"), printable(f"input {name!r} takes {bounds}"))
        for name, bounds in domain.items()
    ]
