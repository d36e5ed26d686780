"""Huawei's `atc` as a backend. It is called as documented, and has never been run by us.

"GE" is the source of CANN's graph engine, which holds `atc` and its manual (hicann/ge on GitHub).
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from npufit import budget, progress
from npufit.backends.protocol import Backend, Compilation, Request, get_backend, refusal
from npufit.backends.worker import time_limit
from npufit.codes import CRASH
from npufit.errors import NpufitError
from npufit.kinds import Engine
from npufit.results import Finding, Symptom
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import SIMULATOR_FOLDER, Manifest, Part, Settings
from npufit.runtime.onnxruntime_executor import OnnxruntimeExecutor

if TYPE_CHECKING:
    import onnx_ir as ir

_MODEL, _BINARY = f"{SIMULATOR_FOLDER}/model.onnx", "model.om"
# A line starts with the code. Newer releases write "[PID: 7] TIME Unsupported_Operator(EZ3003)".
_ERROR = re.compile(r"(?:^\s*|\w+\()(E[A-Z0-9]\d{4})\b.*$", re.MULTILINE)
_UNSUPPORTED = ("E19010", "EZ3002", "EZ3003")
_OURS = ("model", "framework", "output", "input_shape")


def _words(file: str, output: str, part: Part, settings: Settings) -> list[str]:
    for name in sorted(settings.vendor_options.keys() & _OURS):
        raise NpufitError(
            f"--vendor-option cannot set {name}, which npufit gives atc. Leave it out."
        )
    shapes = (f"{spec.name}:{','.join(map(str, spec.shape or ()))}" for spec in part.inputs)
    options = {"model": file, "framework": 5, "output": output, "soc_version": settings.chip}
    # atc splits this at each ";" and trims the names (GE, ParseInputShape). A model with fixed
    # shapes does not need it.
    if all(";" not in spec.name and spec.name == spec.name.strip() for spec in part.inputs):
        options["input_shape"] = ";".join(shapes)
    # It refuses "True" (GE, CheckCompressWeightParamValid).
    for key, value in settings.vendor_options.items():
        options[key] = str(value).lower() if isinstance(value, bool) else value
    return ["atc", *(f"--{key}={value}" for key, value in options.items())]


class AscendBackend(Backend):
    toolchain = "atc"
    engine: Engine = "onnxruntime"
    runs_its_builds = False
    how_to_install = "Install Huawei's CANN, and source its set_env.sh so that atc is on PATH"

    def installed_version(self, wanted: str | None) -> str | None:
        return (wanted or "(version unknown)") if shutil.which("atc") else None

    def stand_in(self, settings: Settings) -> str | None:
        return "it is compiled, not executed, as nothing on a PC runs an .om file"

    def command(self, part: Part, settings: Settings) -> str | None:
        return shlex.join(_words(part.file, Path(part.file).stem, part, settings))

    def compile(self, request: Request) -> Compilation:
        folder, settings = request.folder, request.settings
        (folder / SIMULATOR_FOLDER).mkdir()
        on_host = replace(request, folder=folder / SIMULATOR_FOLDER)
        built = get_backend("onnxruntime").compile(on_host)
        if built.part is None:
            return built
        progress.step(f"compiling for {settings.chip} (atc)")
        with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
            # atc follows links, and refuses a path with a space (GE, CheckInputPathValid).
            shutil.copytree(folder / SIMULATOR_FOLDER, Path(scratch, SIMULATOR_FOLDER))
            words = _words(_MODEL, "model", built.part, settings)
            log = _run(words, scratch, request.trial_seconds or time_limit())
            if log is None:
                return refusal(
                    "atc gave no answer in time (NPUFIT_TIMEOUT sets the limit)", code=CRASH
                )
            made = sorted(Path(scratch).glob("model*.om"))
            if "ATC run success" not in log or not made:
                return Compilation([_failure(log, request.model.graph)])
            shutil.move(made[0], folder / _BINARY)
        return replace(built, part=replace(built.part, file=_BINARY, engine="ascend"))

    def simulate(self, folder: Path, manifest: Manifest, part: Part) -> Executor:
        file = manifest.checked_file(folder, part.beside(_MODEL))
        executor = OnnxruntimeExecutor(file, part, manifest.settings)
        executor.ran = "stand-in"
        executor.notices = (
            "this ran the fitted ONNX in onnxruntime; the .om file was not executed, and all that "
            "npufit says of Ascend is documented, not measured",
        )
        return executor


def _run(words: list[str], folder: str, seconds: float) -> str | None:
    """Its log. None: it hung."""
    with subprocess.Popen(
        words,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            return process.communicate(timeout=min(seconds, budget.current().until_cut))[0]
        except subprocess.TimeoutExpired as hang:
            budget.current().after_hang(hang.timeout)
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _failure(log: str, graph: "ir.Graph") -> Finding:
    from npufit.backends.findings import refused

    errors = sorted(_ERROR.finditer(log), key=lambda found: found[1] not in _UNSUPPORTED)
    reason = " ".join((errors[0][0] if errors else log[-300:]).split())[:500]
    words = {*re.split(r"[\s\[\],'\"]+", reason)}
    nodes = [node for node in graph if node.name in words]
    return refused(nodes, f'atc stops with "{reason}"', symptom=Symptom.of(reason))


BACKEND = AscendBackend()
