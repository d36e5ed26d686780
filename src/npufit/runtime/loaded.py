"""A bundle, opened and ready to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Callable

import numpy as np

from npufit.compat import zip
from npufit.errors import NpufitError, choices, require_known
from npufit.kinds import Engine, Ran
from npufit.runtime.cache import CacheStream
from npufit.runtime.chain import OpenChain
from npufit.runtime.constants import without_constants
from npufit.runtime.decoder import Decoder
from npufit.runtime.entry import OpenEntry, OpenPart
from npufit.runtime.executor import Executor, LateExecutor, is_host_engine, open_on_host
from npufit.runtime.finite import require_finite
from npufit.runtime.manifest import SIMULATOR_FOLDER, Manifest, Part, Settings, read_manifest
from npufit.runtime.noise import missing_noise
from npufit.runtime.plugins import Vendor, vendors
from npufit.runtime.predicting import Prediction, frame_of, prediction, require_fractions
from npufit.runtime.processor import lacking
from npufit.runtime.runnable import require_runnable
from npufit.runtime.stream import StateStream, Stream, require_by_name
from npufit.tensors.archive import read_npz
from npufit.tensors.camera import Camera, converted, framed, with_frame
from npufit.tensors.raw import Quantization
from npufit.tensors.sizes import choose_entry
from npufit.tensors.spec import Arrays, Sample, TensorSpec, accept_sample, show_shape

Simulate = Callable[[Path, Manifest, Part], Executor]
_LEAST_SHOWN = ("stand-in", "simulator", "board", "binary")


class LoadedModel:
    """Takes and gives arrays in the original model's names, shapes and types."""

    def __init__(
        self,
        folder: Path,
        simulate: Simulate,
        core_mask: str | None,
        threads: int | None,
        *,
        refuses_nan: bool = False,
    ) -> None:
        """A user's calls have `refuses_nan`. A comparison wants the NaN, to report where it is."""
        require_threads(threads)
        manifest = read_manifest(folder)
        own_vendors = list(dict.fromkeys(filter(None, map(vendor_of, manifest.parts))))
        _require_core_mask(core_mask, own_vendors, manifest.settings.chip)
        if threads is not None:
            manifest = replace(manifest, settings=replace(manifest.settings, threads=threads))
        for name in manifest.board_files:  # the simulator checks its own
            manifest.checked_file(folder, name)
        require_runnable(folder, manifest)
        self._manifest = manifest
        self._decoder = Decoder.read(folder, manifest.decode) if manifest.decode else None
        self._finite = manifest.finite if refuses_nan else ()
        self._parts: list[OpenPart] = []
        shortcut = self._decoder.tail.shortcut if self._decoder else None
        skipped = manifest.parts_of(manifest.entries[0])[::-1][: shortcut.skips if shortcut else 0]
        for part in manifest.parts:
            start = partial(_open_part, folder, manifest, part, simulate, core_mask)
            # A board needs no onnxruntime for `predict`, which does not run that part.
            late = part in skipped and part.engine == "onnxruntime"
            executor = LateExecutor(start, "onnxruntime") if late else start()
            constants = read_npz(folder / part.constants) if part.constants else {}
            self._parts.append(OpenPart(part, executor, constants))
        self._entries = [OpenEntry(entry, self._parts) for entry in manifest.entries]
        if manifest.chain:
            self._entries = [OpenChain(manifest, self._parts)]
        self._initial = {
            state.input: read_npz(manifest.checked_file(folder, state.initial))[state.input]
            for state in manifest.state
            if state.initial
        }
        executors = [opened.executor for opened in self._parts]
        self.inputs: tuple[TensorSpec, ...] = manifest.inputs
        self.outputs: tuple[TensorSpec, ...] = manifest.outputs
        self.raw_outputs: dict[str, Quantization] = manifest.raw_outputs
        self.engine: Engine = _main_engine(manifest.parts, executors)
        self.ran: Ran = min((executor.ran for executor in executors), key=_LEAST_SHOWN.index)
        if not manifest.compiled and manifest.settings.chip != "cpu":
            self.ran = "stand-in"
        notices = [notice for executor in executors for notice in executor.notices]
        notices += [notice for vendor in own_vendors for notice in vendor.notices()]
        if not manifest.compiled:
            notices.append(
                f"this bundle is not compiled for {manifest.target}: its ONNX runs in onnxruntime"
            )
        self.notices: tuple[str, ...] = tuple(dict.fromkeys(notices))

    def run(self, inputs: Arrays, *, raw: bool = False, out: Sample | None = None) -> Sample:
        """With `raw`, the integers of a --raw-outputs build, by their names in `raw_outputs`.

        `out` holds arrays of your own for any outputs. No run writes to another array that you
        still hold, and the memory of those that you have dropped is used again.
        """
        if raw and not self.raw_outputs:
            raise NpufitError("this bundle has no raw outputs. Build it with --raw-outputs.")
        if self._manifest.cache:
            if out is not None:
                raise NpufitError("a decoder's outputs change in size, so it takes no `out`.")
            return self.stream().run(inputs)
        padding = self._manifest.padding if isinstance(inputs, Mapping) else None
        if padding and (length := padding.length_of(inputs)):
            if out is not None:
                raise NpufitError("these inputs are padded, so the run takes no `out`.")
            results = padding.cropped(self._run(padding.padded(inputs, length)), length)
        else:
            results = self._run(inputs, raw=raw, out=out)
        require_finite(self._finite, results, inputs)
        return results

    def _run(self, inputs: Arrays, *, raw: bool = False, out: Sample | None = None) -> Sample:
        entry, tensors = self._accept(inputs)
        specs = entry.raw_specs if raw else entry.outputs
        if out is not None:
            _require_fit(out, specs, inputs)
        if raw:
            tensors = entry.through_parts(tensors, out or {})
            results = {spec.name: tensors[spec.name] for spec in specs}
        else:
            results = entry.run(tensors, out or {})
        for name, array in (out or {}).items():
            if results[name] is not array:
                made = TensorSpec(name, results[name].dtype.name, results[name].shape)
                _require_fit({name: array}, [made], {})
                array[...], results[name] = results[name], array
        return results

    def predict(
        self,
        picture: Any,
        *,
        format: str | None = None,
        width: int | None = None,
        height: int | None = None,
        stride: int | None = None,
        threshold: float | None = None,
        overlap: float | None = None,
    ) -> Prediction:
        """The result for a file, a uint8 array or a camera's frame, of any size.

        `format` is rgb8, bgr8, gray8, nv12 or nv12-video. `stride` is the bytes from row to row.
        """
        require_fractions(threshold, overlap)
        camera, decoder = require_predictable(self._manifest), self._decoder
        assert decoder is not None
        frame = frame_of(picture, camera, format, (width, height, stride))
        decoder = decoder.with_limits(threshold, overlap)
        entry, tensors = self._entries[0], {camera.input: camera.input_for(frame)}
        if not camera.format:
            entry, tensors = self._accept(tensors)
        if shortcut := decoder.tail.shortcut:
            made = entry.through_parts(tensors, skips=shortcut.skips)
            rows = decoder.rows(made, decoder.threshold, self.raw_outputs)
        else:
            made = entry.run(tensors)
            rows = decoder.rows(made, decoder.threshold)
        # A row that is NaN would pass for an empty one.
        read = shortcut.tensors if shortcut and self._finite else self._finite
        require_finite([name for name in read if name in made], made, tensors)
        place = camera.resize.placement(frame.size, camera.size)
        result = prediction(decoder, rows, place)
        return {"width": frame.size[1], "height": frame.size[0], **result}

    def stream(self) -> Stream:
        """For a sequence of steps. It keeps the state that `--state` or `--max-length` named."""
        if self._manifest.cache:
            return CacheStream(self._manifest.cache, self._entries, self._completed, self._finite)
        specs, state = {spec.name: spec for spec in self.inputs}, self._manifest.state
        zeros = {
            s.input: np.zeros(specs[s.input].static_shape or (), specs[s.input].dtype)
            for s in state
        }
        return StateStream(self.run, state, {**zeros, **self._initial})

    def _completed(self, inputs: Arrays) -> Arrays:
        noise = self._noise(self.inputs, inputs)
        return {**without_constants(inputs, self._manifest.constants), **noise}

    def _noise(self, specs: Sequence[TensorSpec], given: Arrays) -> Sample:
        fp16 = self._manifest.settings.traits.has_fp16_range
        return missing_noise(self._manifest.noise, specs, given, fp16=fp16)

    def _accept(self, inputs: Arrays) -> tuple[OpenEntry, Sample]:
        """The entry for these shapes, and the arrays as it takes them."""
        self._entries[0].require_open()
        if isinstance(stream := self._manifest.cache and self.stream(), CacheStream):
            return self._entries[0], stream.first_feeds(inputs)
        require_by_name(inputs, self.inputs)
        camera = self._manifest.settings.camera
        inputs = without_constants(inputs, self._manifest.constants)
        if (padding := self._manifest.padding) and (length := padding.length_of(inputs)):
            inputs = {**padding.padded(inputs, length)}
        entry = self._entries[choose_entry([opened.inputs for opened in self._entries], inputs)]
        inputs.update(self._noise(entry.inputs, inputs))
        tensors = accept_sample(inputs, with_frame(entry.inputs, inputs, camera))
        return entry, framed(converted(tensors, camera), camera)

    def close(self) -> None:
        for entry in self._entries:
            entry.parts.clear()
        while self._parts:
            self._parts.pop().executor.close()

    def __enter__(self) -> LoadedModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def require_predictable(manifest: Manifest) -> Camera:
    camera = manifest.settings.camera
    if camera is None:
        raise NpufitError(
            "this bundle does not say how its model takes pictures. Build it again with --mean "
            "and --std; for values from 0 to 1, that is --std 255."
        )
    if others := [spec.name for spec in manifest.inputs if spec.name != camera.input]:
        raise NpufitError(
            f"predict gives the model one picture, and it also takes {others[0]!r}. Build it again "
            f"with --constant {others[0]}=VALUE, or use `run`."
        )
    if camera.shape[0] != 1:
        raise NpufitError(
            f"predict gives the model one picture, and it takes {camera.shape[0]}. Export it with "
            "a batch of 1, or use `run`."
        )
    if manifest.decode is None:
        raise NpufitError(
            "this bundle does not say what its outputs mean. Build it again with --decode: "
            "classes, text, mask, probability, a detector's family or a graph of your own."
        )
    return camera


def _require_fit(out: Sample, specs: Sequence[TensorSpec], inputs: Mapping[str, Any]) -> None:
    by_name = {s.name: s for s in specs}
    if not isinstance(out, Mapping):
        raise NpufitError(
            f"out takes arrays by output name, as in out={{{specs[0].name!r}: array}}."
        )
    for name, array in out.items():
        require_known(name, by_name, "out: the model has no output")
        spec, plain = by_name[name], isinstance(array, np.ndarray) and array.flags.carray
        others = [*inputs.values(), *(buffer for key, buffer in out.items() if key != name)]
        if (
            not plain
            or array.dtype != spec.dtype
            or not spec.takes(array.shape)
            or any(np.may_share_memory(array, other) for other in others)
        ):
            raise NpufitError(
                f"out[{name!r}] must be a writable, contiguous {spec.dtype} array of shape "
                f"{show_shape(spec.shape)} that shares no memory with an input or another output."
            )


def runs_here(part: Part, settings: Settings) -> bool:
    """Whether its own file can be executed on this machine."""
    if vendor := vendor_of(part):
        return vendor.on_board(settings)
    return is_host_engine(part.engine) and not lacking(part.needs)


def vendor_of(part: Part) -> Vendor | None:
    return None if is_host_engine(part.engine) else vendors().get(part.engine)


def _main_engine(parts: Sequence[Part], executors: Sequence[Executor]) -> Engine:
    """The chip's before the host's. Copies and onnxruntime also serve beside any other engine."""

    def rank(step: tuple[Part, Executor]) -> tuple[bool, ...]:
        part, executor = step
        engine = executor.engine
        return engine == "numpy", engine == "onnxruntime", is_host_engine(part.engine)

    return min(zip(parts, executors, strict=True), key=rank)[1].engine


def _require_core_mask(core_mask: str | None, own_vendors: Sequence[Vendor], chip: str) -> None:
    """A bundle with no cores to choose from ignores any vendor's mask."""
    if core_mask is None:
        return
    known = [mask for vendor in vendors().values() for mask in vendor.core_masks("")]
    masks = [mask for vendor in own_vendors for mask in vendor.core_masks(chip)] or known
    if core_mask not in masks:
        whose = f" of {chip}, which has fewer cores" * (core_mask in known)
        raise NpufitError(
            f"{core_mask!r} is not a core mask{whose}. {choices(str(core_mask), masks)}"
        )


def require_threads(threads: int | None) -> None:
    if threads is not None and threads < 1:
        raise NpufitError(f"--threads is {threads}. Give 1 or more, or leave it out for all cores.")


def _open_part(
    folder: Path, manifest: Manifest, part: Part, simulate: Simulate, core_mask: str | None
) -> Executor:
    named = [part.file, *filter(None, [part.constants])]
    if any(name not in manifest.board_files for name in named):
        raise NpufitError(
            f"the manifest of {folder} names a file that is not part of the bundle. Build the "
            "bundle again."
        )
    if runs_here(part, manifest.settings):
        if vendor := vendor_of(part):
            return vendor.open_on_board(folder, manifest, part, core_mask)
        return open_on_host(folder / part.file, part, manifest.settings)
    if part.needs and part.beside(f"{SIMULATOR_FOLDER}/model.onnx") not in manifest.files:
        raise NpufitError(
            f"{folder / part.file} is made for a processor with {', '.join(lacking(part.needs))}, "
            "which this one lacks. Build the bundle again on this machine."
        )
    return simulate(folder, manifest, part)
