"""tpu_mlir as a backend."""

import re
from pathlib import Path

import onnx_ir as ir

from npufit.backends.binaries import BinaryBackend
from npufit.backends.numbering import Numbering
from npufit.backends.protocol import Compilation, Request
from npufit.backends.worker import WorkerDied, WorkerError
from npufit.errors import NpufitError, require_known
from npufit.graph.lineage import origins
from npufit.profiles.patterns import PATTERNS
from npufit.results import Finding
from npufit.runtime.manifest import Settings
from npufit.vendors.sophgo.chips import chip_named
from npufit.vendors.sophgo.recipe import RECIPE

_MODES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "int8": "INT8"}
# Of model_deploy. True stands for an option without a value.
_OPTIONS = (
    *("asymmetric", "compress_mode", "disable_layer_group", "gelu_mode", "high_precision"),
    *("matmul_perchannel", "num_core", "opt"),
)
# Its programs fail by an assertion, or with one of these words.
_ERROR = re.compile(
    r"Assertion [`'].*' failed|^.*(?:ASSERT|[Nn]ot [Ii]mplement|[Nn]ot support|\berror:).*$"
    r"|^.*(?=\n.*UNREACHABLE executed)",
    re.MULTILINE,
)
_CRASH = re.compile(r"^(?:Segmentation fault|Aborted|Floating point exception)", re.MULTILINE)
_UNSUPPORTED = re.compile(r"Op not support: *\{(.*)\}")
_OPEN = PATTERNS["data_dependent_shape"]
_NOT_FIXED = "the size of its output depends on the data, and an NPU part needs fixed sizes"

_REPRODUCER = """
def build_and_run(model, feeds):
    import subprocess

    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    np.savez("feeds.npz", **feeds)
    Path("list.txt").write_text("feeds.npz")
    deploy = "model_deploy --mlir m.mlir --model {file} {options}"
    commands = [f"model_transform --model_name m --model_def {{model}} --mlir m.mlir"]
    if {int8!r}:
        commands.append("run_calibration m.mlir --data_list list.txt --tune_num 0 -o table")
        deploy += " --calibration_table table"
    commands += [deploy, "model_runner --input feeds.npz --model {file} --output made.npz"]
    for command in commands:
        subprocess.run(command.split(), check=True)
    return list(np.load("made.npz").values())
"""


class SophgoBackend(BinaryBackend):
    name, toolchain, recipe = "sophgo", RECIPE.distribution, RECIPE
    script = Path(__file__).with_name("job.py")
    computes_integers_in_floats = True
    method = "max"

    def file_name(self, chip: str) -> str:
        return "model.cvimodel" if chip_named(chip).small else "model.bmodel"

    def higher_precision(self, chip: str, *, mixing: bool) -> str:
        return chip_named(chip).floats

    def gives_times(self, settings: Settings) -> bool:
        return not chip_named(settings.chip).small

    def compile(self, request: Request) -> Compilation:
        """tpu_mlir would make a dynamic network, which an executor of fixed sizes gets wrong."""
        findings = [
            Finding(_OPEN.code, "refused", origins(node), _NOT_FIXED, _OPEN.advice, node.op_type)
            for node in request.model.graph
            if _OPEN.match(node)
        ]
        return Compilation(findings) if findings else super().compile(request)

    def build_arguments(self, settings: Settings) -> dict[str, object]:
        floats = _MODES[self.higher_precision(settings.chip, mixing=False)]
        # Zero points and a scale for each column of a MatMul together give wrong results.
        chosen = settings.vendor_options.keys() & {"asymmetric", "matmul_perchannel"}
        return {
            "chip": settings.chip,
            "options": _deploy_options(settings),
            "floats": floats,
            "asymmetric": not chosen and chip_named(settings.chip).has_zero_points,
        }

    def reason(self, error: WorkerError | WorkerDied, log: str) -> str:
        if isinstance(error, WorkerError) and "tpuc-opt" not in str(error):
            return f"{error.kind}: {error}"
        said = _ERROR.findall(log) or [f"tpuc-opt: {crash}" for crash in _CRASH.findall(log)]
        return next(iter(said), str(error) * isinstance(error, WorkerError))

    def nodes_at_fault(self, reason: str, numbering: Numbering) -> list[ir.Node]:
        lacking = re.findall(r"\w+", "".join(_UNSUPPORTED.findall(reason)))
        nodes = [node for node in numbering.nodes if node.op_type in lacking]
        return nodes or numbering.find(reason)

    def reproducer(self, settings: Settings) -> str:
        file, options = self.file_name(settings.chip), " ".join(_deploy_options(settings))
        return _REPRODUCER.format(file=file, options=options, int8=settings.precision == "int8")


def _deploy_options(settings: Settings) -> list[str]:
    words = ["--processor", settings.chip, "--quantize", _MODES[settings.precision]]
    for key, value in settings.vendor_options.items():
        require_known(key, _OPTIONS, "--vendor-option cannot set")
        words += [f"--{key}"] * value if isinstance(value, bool) else [f"--{key}", str(value)]
    # tpu_mlir takes any number. The board's library then stops (libsophon, refine_core_list).
    cores, wanted = chip_named(settings.chip).cores, settings.vendor_options.get("num_core", 1)
    if str(wanted) not in map(str, range(1, cores + 1)):
        raise NpufitError(
            f"--vendor-option num_core is {wanted}, and the {settings.chip} has {cores}. Give a "
            "number of cores that it has."
        )
    for word in words:  # the toolchain hands them to a shell
        if not re.fullmatch(r"[\w.-]+", word, re.ASCII):
            raise NpufitError(f"tpu_mlir cannot take {word!r}. Give a number or one plain word.")
    return words


BACKEND = SophgoBackend()
