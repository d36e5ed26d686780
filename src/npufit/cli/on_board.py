"""`python3 npufit.pyz`: the commands that a board has, in plain text."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence

from npufit.commands.predict import predict
from npufit.commands.run import run, verify
from npufit.errors import NpufitError
from npufit.report.as_json import to_json
from npufit.report.marks import prediction_lines
from npufit.results import PredictResult, RunResult, VerifyResult
from npufit.version import __version__

_COMMANDS: dict[str, Callable[..., PredictResult | RunResult | VerifyResult]] = {
    "predict": predict,
    "run": run,
    "verify": verify,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("npufit.pyz", description="Run npufit's bundles on a board.")
    parser.add_argument("--version", action="version", version=f"npufit {__version__}")
    commands = parser.add_subparsers(required=True, dest="command")
    verifying = commands.add_parser("verify", help="compare a bundle with the original")
    verifying.add_argument("--tolerance", type=float)
    running = commands.add_parser("run", help="run a bundle on samples")
    running.add_argument("--inputs", required=True, metavar="PATH")
    running.add_argument("-o", "--output", required=True, metavar="OUT.npz")
    running.add_argument("--threads", type=int)
    running.add_argument("--raw", action="store_true")
    running.add_argument("--dump", metavar="FOLDER")
    predicting = commands.add_parser("predict", help="give the result for each picture")
    predicting.add_argument("--inputs", required=True, metavar="PATH")
    predicting.add_argument("--draw", metavar="FOLDER")
    predicting.add_argument("--threshold", type=float)
    predicting.add_argument("--overlap", type=float)
    predicting.add_argument("--threads", type=int)
    for command in (verifying, running, predicting):
        command.add_argument("bundle", metavar="DIR")
        command.add_argument("--core-mask")
        command.add_argument("--json", action="store_true")
    return parser


def main(words: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(words))
    command, as_json = arguments.pop("command"), arguments.pop("json")
    try:
        result = _COMMANDS[command](**arguments)
    except (NpufitError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        print(f"error: this needs the module {error.name}. Install it.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    text = to_json(result) if as_json else "\n".join(_lines(result))
    encoding = sys.stdout.encoding or "ascii"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    errors = getattr(result, "errors", ())
    for message in errors:
        print(f"error: {message}", file=sys.stderr)
    return 2 if errors else 0 if result.ok else 1


def _lines(result: PredictResult | RunResult | VerifyResult) -> Iterator[str]:
    if isinstance(result, PredictResult):
        yield from prediction_lines(result)
        return
    yield from (f"note: {notice}" for notice in result.notices)
    if isinstance(result, RunResult):
        yield f"Wrote {result.output}."
        return
    for comparison in result.comparisons:
        entry = f" for {comparison.entry}" if comparison.entry else ""
        for output in comparison.outputs:
            verdict = "agrees" if output.agrees else f"DIFFERS: {output.reason or output.detail}"
            yield f"{output.name!r}{entry} {verdict}"
    verb = "agrees with" if result.ok else "DIFFERS from"
    unverified = " The bundle itself is not verified." * (result.ok and not result.verified)
    yield f"The {result.target} bundle {verb} the original.{unverified}"
