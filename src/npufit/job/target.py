"""A target as the options ask for it: its profile, its backend and the settings of a build."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from npufit.backends.protocol import Backend, Compilation, Request, get_backend
from npufit.errors import NpufitError, choices
from npufit.files import StrPath
from npufit.graph.opsets.convert import LOWEST_OPSET
from npufit.graph.queries import name_of
from npufit.graph.section import live_nodes
from npufit.graph.views import with_plain_edges
from npufit.options import TargetOptions
from npufit.precisions import W8A16
from npufit.profiles.assess import Assessor
from npufit.profiles.load import is_file, load_profile, shipped_name
from npufit.profiles.schema import Profile
from npufit.runtime.loaded import require_threads
from npufit.runtime.manifest import Settings
from npufit.tensors.camera import Camera
from npufit.transforms.placement.constraints import CPU, CUDA, NPU

ENGINES = ("onnxruntime", "openvino", "tvm")


@dataclass(frozen=True)
class Target:
    profile: Profile
    backend: Backend
    settings: Settings
    # The toolchain's version, if it is installed.
    installed: str | None
    assessor: Assessor
    notices: tuple[str, ...]
    # The user's, in place of the profile's.
    opset: int | None = None
    # The user's, for what runs on the CPU.
    engine: str | None = None
    # By the fitted model's nodes, where some are not at `default_device`.
    devices: Mapping[str, str] = field(default_factory=dict)
    # Whether the runtime reshapes and casts a part's inputs and outputs, where that saves a layer.
    plain_edges: bool = False
    # The fitted model's last nodes, where they were cut off for the host.
    tail: frozenset[str] = frozenset()
    # Whether the user asks for 16-bit activations in all layers of an int8 build.
    wide_activations: bool = False

    @property
    def default_device(self) -> str:
        return {CPU: CPU, "aarch64": CPU, CUDA: CUDA}.get(self.profile.chip, NPU)

    @property
    def cpu_backend(self) -> Backend | None:
        return get_backend(self.engine) if self.engine else None

    @property
    def takes_qdq(self) -> bool:
        """Whether it is for npufit to quantize the model."""
        return self.settings.traits.needs_calibration and not self.backend.method

    @property
    def higher_precision(self) -> str:
        """For the sensitive layers of an int8 build."""
        return self.backend.higher_precision(self.settings.chip, mixing=False)

    def device_of(self, node: ir.Node) -> str:
        return self.devices.get(name_of(node), self.default_device)

    def own_nodes(self, model: ir.Model) -> list[ir.Node]:
        """Those that run on the target's own device."""
        nodes = live_nodes(model.graph)
        return [node for node in nodes if self.device_of(node) == self.default_device]

    def compile(self, request: Request) -> Compilation:
        """One part, for the target's own device."""
        if self.plain_edges:
            graph, settings = request.model.graph, request.settings
            kept = [*map(name_of, graph.outputs)] * settings.raw_outputs
            kept += [settings.camera.input] if settings.camera else []
            model = with_plain_edges(request.model, self.assessor.is_slow_at_edge, kept)
            request = replace(request, model=model)
        return self.backend.compile(request)

    def with_edges(self, camera: Camera | None, *, raw_outputs: bool, compiler: bool) -> "Target":
        """For a build whose inputs are frames, or whose outputs are integers."""
        if ((camera and camera.format) or raw_outputs) and not compiler:
            raise NpufitError(
                "--input-format and --raw-outputs need the compiler. Leave out --no-compiler."
            )
        if raw_outputs and (not self.settings.traits.needs_calibration or self.takes_qdq):
            raise NpufitError(
                "--raw-outputs needs an int8 build: give --precision int8 and an NPU target. For a "
                "QDQ model, `npufit strip` gives integer outputs."
            )
        settings = replace(self.settings, camera=camera, raw_outputs=raw_outputs)
        return replace(self, settings=settings)

    def with_options(self, options: Mapping[str, object]) -> "Target":
        options = {**self.settings.vendor_options, **options}
        return replace(self, settings=replace(self.settings, vendor_options=options))

    def require_simulator(self) -> None:
        if not self.backend.runs_its_builds:
            raise NpufitError(
                f"nothing here can run a build for {self.profile.name}. Dump its layers on the "
                "device, and give that folder in place of --target."
            )
        self.require_compiler(optional=False)

    def require_compiler(self, *, optional: bool = True) -> None:
        if self.installed:
            return
        wanted, recipe = self.settings.toolkit, self.backend.recipe
        name = f"{self.backend.toolchain} {wanted or ''}".strip()
        otherwise = ", or give --no-compiler to go on without it" if optional else ""
        if recipe is None:
            fix = self.backend.how_to_install
            raise NpufitError(
                f"{self.profile.name} needs {name}, which is not here. {fix}{otherwise}."
            )
        option = f" --toolkit {wanted}" if wanted else ""
        raise NpufitError(
            f"{self.profile.name} needs {name}, which is not installed. Install it with "
            f"`npufit sdk install {recipe.name}{option}`{otherwise}."
        )


def choose_target(target: StrPath, options: TargetOptions) -> Target:
    toolkit, opset, threads = options.toolkit, options.opset, options.threads
    if opset is not None and opset < LOWEST_OPSET:
        raise NpufitError(f"--opset is {opset}. npufit converts to {LOWEST_OPSET} and later.")
    precision = options.precision and options.precision.lower()
    require_threads(threads)
    engine = options.engine and options.engine.lower()
    backend = get_backend(_with_engine(load_profile(target, precision, toolkit), engine).backend)
    installed = backend.installed_version(toolkit)
    profile = _with_engine(load_profile(target, precision, toolkit or installed), engine)
    wide, precision = precision == W8A16, profile.precision
    caveat = f"each result for {profile.backend} targets is {profile.caveat}"
    notices = [caveat] if profile.caveat else []
    if not is_file(target) and (alias := shipped_name(os.fspath(target))[1]):
        notices.insert(0, alias.notice)
    if profile.toolkit and (toolkit or installed) not in (None, profile.toolkit):
        notices.append(
            f"the profile is for {backend.toolchain} {profile.toolkit}, not {toolkit or installed}"
        )
    conditions = f"{backend.toolchain} {profile.toolkit or ''}".strip() + f", {precision}"
    settings = Settings(
        profile.chip, precision, toolkit, threads, dict(options.vendor_options or {})
    )
    assessor = Assessor(profile, conditions)
    made = Target(profile, backend, settings, installed, assessor, tuple(notices), opset, engine)
    return replace(made, wide_activations=wide)


def _with_engine(profile: Profile, engine: str | None) -> Profile:
    """Beside an NPU, the engine is for the CPU parts alone."""
    if engine and engine not in ENGINES:
        raise NpufitError(f"there is no engine {engine!r}. {choices(engine, ENGINES)}")
    if engine and not (chosen := get_backend(engine)).installed_version(None):
        raise NpufitError(f"{chosen.toolchain} is not installed. {chosen.how_to_install}.")
    if profile.backend not in ENGINES:
        return profile
    if profile.backend != "onnxruntime" and engine not in (None, profile.backend):
        raise NpufitError(
            f"{profile.name} in {profile.precision} needs {profile.backend}. Leave out --engine."
        )
    name = engine or profile.backend
    static = profile.static_shapes or get_backend(name).needs_static_shapes
    return profile.model_copy(update={"backend": name, "static_shapes": static})
