"""A stand-in for pyACL, written from its manual. It fails where that says that a call is wrong."""

import ctypes
import itertools
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from ask_chip import ask

_INVALID, _STARTED, _NO_CONTEXT, _OTHER_CHIP = 100000, 100002, 107002, 145001
_TYPES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int64": 9, "bool": 12}
_HOST_TO_DEVICE, _DEVICE_TO_HOST = 1, 2
# By handle: all that was made and is not yet destroyed. A handle is no address of the host's.
alive = {}
_handles, _thread, _state = itertools.count(8, 8), threading.local(), set()


def _make(kind, value=None):
    handle = next(_handles)
    alive[handle] = kind, value
    return handle


def _get(kind, handle):
    assert alive[handle][0] == kind
    return alive[handle][1]


def _destroy(kind):
    def destroy(handle):
        _get(kind, handle)
        assert kind not in ("memory", "model") or _has_context()
        del alive[handle]
        return 0

    return destroy


def _has_context():
    return getattr(_thread, "context", None) in alive


def init():
    status = _STARTED if "started" in _state else 0
    _state.add("started")
    return status


def get_soc_name():
    return os.environ.get("STAND_IN_SOC", "Ascend310P3")


def _set_device(device):
    return 0 if "started" in _state and device == 0 else _INVALID


def _set_context(context):
    _get("context", context)
    _thread.context = context
    return 0


def _create_context(device):
    context = _make("context")
    return context, _set_device(device) or _set_context(context)


def _malloc(size, policy):
    assert size > 0 and policy in (0, 1, 2)
    return (_make("memory", bytearray(size)), 0) if _has_context() else (0, _NO_CONTEXT)


def _memcpy(to, room, source, count, direction):
    if not _has_context():
        return _NO_CONTEXT
    memory = _get("memory", {_HOST_TO_DEVICE: to, _DEVICE_TO_HOST: source}[direction])
    if count > min(room, len(memory)):
        return _INVALID
    if direction == _HOST_TO_DEVICE:
        memory[:count] = ctypes.string_at(source, count)
    else:
        ctypes.memmove(to, bytes(memory), count)
    return 0


def _load(path):
    content = Path(path).read_bytes()
    if not _has_context() or ("--soc_version=" + get_soc_name()).encode() not in content:
        return 0, _OTHER_CHIP if _has_context() else _NO_CONTEXT
    facts, _ = ask("describe", content)
    outputs = [
        {**spec, "name": f"Node_{place}:0:{spec['name']}", "place": place}
        for place, spec in enumerate(facts["outputs"])
    ]
    inputs = [{**spec, "place": place} for place, spec in enumerate(facts["inputs"])]
    # Nothing promises the ONNX's order.
    return _make("model", {"content": content, "input": inputs[::-1], "output": outputs[::-1]}), 0


def _describe(description, model):
    _get("description", description).update(_get("model", model))
    return 0


def _size(spec):
    return int(np.prod(spec["shape"])) * np.dtype(spec["dtype"]).itemsize


def _add_buffer(dataset, buffer):
    _get("dataset", dataset).append(buffer)
    return dataset, 0


def _memories(specs, dataset):
    buffers = [_get("buffer", tensor) for tensor in _get("dataset", dataset)]
    assert [size for _, size in buffers] == [_size(spec) for spec in specs]
    pairs = sorted(zip(specs, buffers), key=lambda pair: pair[0]["place"])
    return [(spec, _get("memory", address)) for spec, (address, _) in pairs]


def _execute(handle, inputs, outputs):
    if not _has_context():
        return _NO_CONTEXT
    model = _get("model", handle)
    arrays = [
        np.frombuffer(bytes(memory), spec["dtype"]).reshape(spec["shape"])
        for spec, memory in _memories(model["input"], inputs)
    ]
    _, results = ask("run", model["content"], arrays)
    for (spec, memory), array in zip(_memories(model["output"], outputs), results):
        memory[:] = array.astype(spec["dtype"]).tobytes()
    return 0


def create_data_buffer(address, size):
    return _make("buffer", (address, size))


destroy_data_buffer = _destroy("buffer")
rt = SimpleNamespace(
    set_device=_set_device,
    create_context=_create_context,
    set_context=_set_context,
    destroy_context=_destroy("context"),
    get_run_mode=lambda: (1, 0),
    malloc=_malloc,
    free=_destroy("memory"),
    memcpy=_memcpy,
)
mdl = SimpleNamespace(
    load_from_file=_load,
    unload=_destroy("model"),
    create_desc=lambda: _make("description", {}),
    get_desc=_describe,
    destroy_desc=_destroy("description"),
    create_dataset=lambda: _make("dataset", []),
    add_dataset_buffer=_add_buffer,
    destroy_dataset=_destroy("dataset"),
    execute=_execute,
)


def _add_queries(side):
    def query(read):
        return lambda description, index: read(_get("description", description)[side][index])

    setattr(
        mdl, f"get_num_{side}s", lambda description: len(_get("description", description)[side])
    )
    setattr(mdl, f"get_{side}_name_by_index", query(lambda spec: spec["name"]))
    setattr(mdl, f"get_{side}_size_by_index", query(_size))
    setattr(mdl, f"get_{side}_data_type", query(lambda spec: _TYPES[spec["dtype"]]))


_add_queries("input")
_add_queries("output")
