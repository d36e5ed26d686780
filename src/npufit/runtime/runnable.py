"""How much of the manifest's format this runtime executes. It refuses the rest."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from npufit.errors import NpufitError
from npufit.runtime.executor import is_host_engine
from npufit.runtime.manifest import Manifest
from npufit.runtime.program import plain_layout


def require_runnable(folder: Path, manifest: Manifest) -> None:
    if feature := next(_unsupported(manifest), None):
        raise NpufitError(
            f"{folder} {feature}, which this npufit cannot run. Upgrade npufit, or build the "
            "bundle again with this one."
        )


def _unsupported(manifest: Manifest) -> Iterator[str]:
    """A vendor's library converts to its file's layouts. The host's engines take plain arrays."""
    for entry in manifest.entries:
        for part in (p for p in manifest.parts_of(entry) if is_host_engine(p.engine)):
            for specs, layouts in part.sides:
                for index, spec in enumerate(specs):
                    raw = entry.raw_outputs.get(spec.name) if specs is part.outputs else None
                    found, plain = layouts.get(spec.name), plain_layout(spec, index, raw)
                    for key, value in vars(found).items() if found else ():
                        if not plain or value != getattr(plain, key):
                            why = f"the file has {key} {value!r}"
                            yield f"needs a conversion of {spec.name!r} for {part.file} ({why})"
