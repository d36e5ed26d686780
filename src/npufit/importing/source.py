"""The user's model, imported, with its shapes pinned and its outputs chosen."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from npufit import progress
from npufit.analysis.decoder import max_length_hint
from npufit.analysis.index_checks import Indices
from npufit.analysis.indices import index_of
from npufit.analysis.patches.recognise import TENSORFLOW_PATCHES, has_unbuilt_kernel
from npufit.analysis.state import open_state, pin_state_batch, state_options
from npufit.arguments import Model, Shapes
from npufit.backends.protocol import get_backend
from npufit.decoding.choose import Choice, choose_tail
from npufit.errors import NpufitError
from npufit.graph.constants import pin_constants
from npufit.graph.cut import end_at
from npufit.graph.ending import with_ends
from npufit.graph.io import load_model
from npufit.graph.lineage import origins
from npufit.graph.queries import given, is_foreign, is_quantized, name_of, operator_of, specs_of
from npufit.graph.shapes import pin_batch, pin_shapes, require_static
from npufit.graph.simplifying.simplify import simplify
from npufit.importing import expansion
from npufit.importing.batches import lengths_first, not_batches
from npufit.importing.imported import Framework, Imported, import_model
from npufit.importing.integer_pictures import for_integer_input
from npufit.importing.noise import POOL, replace_random_nodes
from npufit.importing.number_types import retype
from npufit.importing.sizes import shapes_of_samples
from npufit.importing.soundness import require_consistent
from npufit.options import Options
from npufit.profiles.schema import Profile
from npufit.runtime.constants import Constant
from npufit.runtime.noise import NoiseInput
from npufit.tensors.camera import Camera, PictureOptions
from npufit.tensors.resizing import Resize
from npufit.tensors.spec import Sample, show_shape


@dataclass(frozen=True)
class Source:
    name: str
    # What the user gave: the model's own file first, then its external data and its constants.
    files: tuple[Path, ...]
    # The ONNX file that is the original. None: onnxruntime can only run `as_given`.
    original: Path | None
    framework: Framework | None
    # Every node as the file has it, unless some had to be written out in standard operators.
    as_given: ir.Model
    simplified: ir.Model
    # Nodes that `simplified` has in another form, whatever the target.
    replaced: tuple[ir.Node, ...]
    # Whether the original is quantized, and rounds at other places than `simplified` does.
    rounds_elsewhere: bool
    # Inputs whose symbolic batch became 1 without the user's asking.
    unpinned_batch: tuple[str, ...]
    # Inputs whose open sizes became those of the samples.
    sized_by_samples: tuple[str, ...]
    # Inputs whose symbolic first axis is time or a count.
    not_batches: tuple[str, ...]
    pictures: PictureOptions
    camera: Camera | None
    tail: Choice
    # Inputs of the original that are weights in both of those.
    constants: Sample
    # Inputs of both that stand for the original's random nodes.
    noise: tuple[NoiseInput, ...]
    # Slices at a run-time offset, which in `simplified` cannot pass the end of their tensor.
    fixed_slices: tuple[str, ...]
    # Those of the target, which count as rounding.
    kernel_errors: Mapping[str, float]
    # What else to tell the user of the import.
    changes: tuple[str, ...]
    # The model before a fused node was written out for only some values of its inputs.
    fused: ir.Model | None = None

    @property
    def pinned(self) -> tuple[Constant, ...]:
        return tuple(Constant.of(*item) for item in self.constants.items())

    @property
    def indices(self) -> Indices:
        return Indices(self.fused or self.simplified, self.fixed_slices)

    @property
    def notices(self) -> list[str]:
        notices = [
            f"the symbolic batch of {name!r} is 1 here; --shape sets another"
            for name in self.unpinned_batch
        ]
        notices += self.changes
        if self.tail.advice:
            notices.append(self.tail.advice)
        usual = self.tail.resize if self.camera and not self.pictures.resize else None
        if usual and usual.mode != "stretch":
            notices.append(
                f"pictures are stretched, and such models are trained with --resize {usual.mode}"
            )
        if self.pictures.for_unit_pixels:
            notices.append(
                "--mean and --std are under 1, so npufit applies them to pixels from 0 to 1"
            )
        shapes = {spec.name: spec.shape for spec in specs_of(self.as_given.graph.inputs)}
        for noise in self.noise:
            shape = shapes[noise.input]
            notices.append(
                f"the random node {noise.node!r} is the input {noise.input!r} here: "
                f"{noise.described}, {show_shape(shape)}"
                + ", repeated if the model needs more"
                * (shape == (POOL,))
            )
        return notices


def open_source(
    model: Model,
    profile: Profile,
    options: Options,
    *,
    fixed_slices: bool = True,
    any_length: bool = False,
) -> Source:
    """With `any_length`, only a batch is pinned."""
    shapes, outputs, state = options.model.shapes, options.model.outputs, options.model.state
    constants, inputs = options.model.constants or {}, options.reference.inputs
    if isinstance(model, str | os.PathLike):
        progress.step(f"reading {Path(model).name}")
    ends = [outputs] if isinstance(outputs, str) else outputs or []
    imported = import_model(model, shapes, ends, inputs)
    file = load_model(imported.onnx)
    as_given, graph = file.model, file.model.graph
    if imported.framework:
        _in_the_frameworks_names(as_given, imported)
        ends = [end.removesuffix(":0") for end in ends]
    if ends:
        end_at(as_given, ends)
    pin_shapes(graph, shapes or {})
    pinned = pin_constants(graph, constants)
    arrays = [Path(given) for given in constants.values() if isinstance(given, str | os.PathLike)]
    batch, long = [], not_batches(graph, None if imported.framework else imported.onnx, pinned)
    long += lengths_first(graph) if any_length else []
    has_patches = any(operator_of(node) == TENSORFLOW_PATCHES for node in graph)
    static = profile.static_shapes or bool(open_state(graph, state or {}))
    if static or has_patches:
        batch = pin_batch(graph, long)
    sized: Shapes = {}
    if static and not any_length:
        pin_shapes(graph, sized := shapes_of_samples(graph, inputs, pinned))
    if state:
        pin_state_batch(graph, state)
    if profile.static_shapes and not any_length:
        pairs = "" if state else state_options(graph)
        require_static(graph, profile.name, long, max_length_hint(graph), pairs)
    on_chip = get_backend(profile.backend).input_formats if options.pictures.input_format else ()
    camera = options.pictures.camera_for(specs_of(graph.inputs), on_chip)
    noise = replace_random_nodes(as_given)
    known = expansion.is_known_or_fused if profile.static_shapes else expansion.is_known
    runs_as_it_is = not expansion.has_expansions(as_given)
    expands = expansion.has_expansions(as_given, known)
    shaped = expansion.with_shapes(as_given, known) if expands else as_given.clone()
    as_given = expansion.expand(shaped, known) if expands else as_given
    simplified = as_given.clone() if expands else shaped
    slices = simplify(simplified, fixed_sizes=profile.static_shapes and fixed_slices)
    simplified = expansion.drop_unbuilt_kernels(simplified)
    require_consistent(simplified, imported.name)
    changes = [
        f"output {name!r} is a tensor here, with the classes in the order of its ZipMap"
        for name in file.unzipped
        if name in map(name_of, graph.outputs)
    ]
    type_notices, dropped = retype(simplified, profile)
    replaced = [n for n in shaped.graph if has_unbuilt_kernel(n) or (expands and known(n))]
    graph, named = as_given.graph, {*map(origins, replaced)}
    for declared, inferred in zip(graph.outputs, simplified.graph.outputs, strict=True):
        declared.type, declared.shape = inferred.type, inferred.shape
    for value in (*graph.inputs, *graph.outputs):
        _require_numbers(value, graph)
    camera = camera and for_integer_input(camera, simplified.graph)
    files = (*(imported.files if imported.framework else file.files), *arrays)
    tail = choose_tail(simplified, files[0] if files else None, camera, options.decoding)
    if camera and tail.resize:
        camera = replace(camera, resize=Resize.parse(options.pictures.resize, tail.resize))
    return Source(
        name=imported.name,
        files=files,
        original=imported.onnx if runs_as_it_is and not imported.framework else None,
        framework=imported.framework,
        as_given=as_given,
        simplified=simplified,
        replaced=(*replaced, *(node for node in dropped if origins(node) not in named)),
        rounds_elsewhere=is_quantized(graph) and bool(imported.framework or expands or dropped),
        unpinned_batch=tuple(batch),
        sized_by_samples=tuple(sized),
        not_batches=tuple(long),
        pictures=options.pictures,
        camera=camera,
        tail=tail,
        constants=pinned,
        noise=noise,
        fixed_slices=tuple(slices),
        kernel_errors=profile.kernel_errors,
        changes=(*changes, *type_notices),
        fused=shaped if any(node.domain and index_of(node) for node in replaced) else None,
    )


def _in_the_frameworks_names(model: ir.Model, imported: Imported) -> None:
    """TensorFlow's `image:0` is `image`."""
    names = imported.framework.names if imported.framework else {}
    values = [*model.graph.inputs, *(t for node in model.graph for t in given(node.outputs))]
    taken = {*map(name_of, values), *model.graph.initializers}
    for value in values:
        if (plain := names.get(name_of(value), name_of(value).removesuffix(":0"))) not in taken:
            value.name = plain
    for node in model.graph:
        if is_foreign(node) and not node.domain and not expansion.is_known(node):
            fix = (
                f"Define it with npufit.register_expansion({node.op_type!r}, f), or end the model "
                "before it with --outputs"
            )
            raise NpufitError(
                f"node {origins(node)[0]!r} of {imported.name} is a {node.op_type}, which has no "
                f"ONNX form. {with_ends(fix, model.graph, origins(node))}"
            )


def _require_numbers(value: ir.Value, graph: ir.Graph) -> None:
    dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
    if dtype is None or dtype.numpy().isbuiltin != 1 or dtype.numpy().kind not in "biuf":
        fix = "Export the model with such tensors, or end it earlier with --outputs"
        last = origins(node) if (node := value.producer()) else ()
        raise NpufitError(
            f"{value.name!r} has type {value.type or 'unknown'}, and inputs and outputs must be "
            f"tensors of a number type that NumPy has. {with_ends(fix, graph, last)}"
        )
