"""What computes for the stand-ins of the boards' libraries, which are in stand_ins/.

A stand-in gets a compiled file alone, maybe in another process and another Python. It asks this
server, which finds the bundle of that file and runs the vendor's simulator.
"""

import io
import json
import os
import struct
import subprocess
import tempfile
import threading
from multiprocessing.connection import Client, Listener
from pathlib import Path

import numpy as np

from npufit.backends.protocol import get_backend
from npufit.backends.simulating import execute
from npufit.files import sha256
from npufit.runtime.manifest import MANIFEST, read_manifest

import device_memory

STAND_INS = Path(__file__).with_name("stand_ins")


def build_library(name, folder, compiler="cc", defines=()):
    """A stand-in in C, as an SDK's folder with include/ and lib/."""
    source, small = STAND_INS / "c", name == "rknnmrt"
    (folder / "lib").mkdir(parents=True)
    (folder / "include").symlink_to(source / "include")
    files = source / ("rknnrt.c" if small else f"{name}.c"), source / "chip.c"
    options = ["-shared", "-fPIC", "-I", folder / "include", *["-DSMALL"] * small]
    options += [f"-Wl,-soname,lib{name}.so", *(f"-D{define}" for define in defines)]
    subprocess.run([compiler, *options, *files, "-o", folder / "lib" / f"lib{name}.so"], check=True)
    return folder


class Chip:
    """`facts` go to the stand-in. With `runs`, that bundle is computed in place of any other."""

    def __init__(self, root):
        self.facts, self.runs, self.calls = {}, None, []
        self._root, self._open, self._tensors = root, {}, {}
        self._scratch = tempfile.TemporaryDirectory(dir="/tmp")  # a socket's path must be short
        self.address = f"{self._scratch.name}/chip"
        self._listener = Listener(self.address)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        while True:
            with self._listener.accept() as connection:
                if not (request := json.loads(connection.recv_bytes())):
                    return
                if "digest" not in request:
                    self._serve_c(request["do"], connection)
                    continue
                arrays = [*np.load(io.BytesIO(connection.recv_bytes())).values()]
                self.calls.append(request)
                facts, arrays = getattr(self, request["do"])(request["digest"], arrays)
                np.savez(content := io.BytesIO(), *arrays)
                connection.send_bytes(json.dumps(facts).encode())
                connection.send_bytes(content.getvalue())

    def _serve_c(self, task, connection):
        """stand_ins/c/chip.h has the other side."""
        digest = sha256(Path(os.fsdecode(connection.recv_bytes())))
        try:
            folder, manifest, part = self._find(digest)
        except LookupError:
            connection.send_bytes(b"")
            return
        executor, key = self._simulator(digest), (digest, self.runs)
        if key not in self._tensors:
            describe = getattr(device_memory, part.engine)
            self._tensors[key] = [*describe(folder, manifest, part, executor)]
        stored = self._tensors[key]
        if task == "tensors":
            texts = manifest.settings.chip, self.facts.get("version", "9.0.0")
            head = struct.pack("32s32s2i", *map(str.encode, texts), len(part.inputs), len(stored))
            connection.send_bytes(head + b"".join(tensor.packed() for tensor in stored))
            return
        inputs = {
            tensor.place: tensor.read(connection.recv_bytes(), how, part.inputs[tensor.place])
            for tensor, how in zip(stored, connection.recv_bytes().decode(), strict=True)
            if not tensor.is_output
        }
        outputs = executor.run([inputs[place] for place in sorted(inputs)])
        for tensor in stored[len(inputs) :]:
            connection.send_bytes(tensor.written(outputs[tensor.place] * self.facts.get("gain", 1)))

    def _find(self, digest):
        for folder in [self.runs] if self.runs else (b.parent for b in self._root.rglob(MANIFEST)):
            manifest = read_manifest(folder)
            parts = [p for p in manifest.parts if p.engine != "onnxruntime"]
            for part in parts if any(folder.glob("**/sim")) else ():
                if self.runs or sha256(folder / part.file) == digest:
                    return folder, manifest, part
        raise LookupError(digest)

    def _simulator(self, digest):
        if (key := (digest, self.runs)) not in self._open:
            folder, manifest, part = self._find(digest)
            self._open[key] = execute(folder, manifest, part)
        return self._open[key]

    def describe(self, digest, _):
        folder, manifest, part = self._find(digest)
        inputs, outputs = ([vars(spec) for spec in specs] for specs, _ in part.sides)
        own = {"chip": manifest.settings.chip, "frames": manifest.settings.frame_places(part)}
        made = (folder / part.beside("sim/model.onnx")).read_bytes()
        own["loads"] = not any(word.encode() in made for word in self.facts.get("refuses", ()))
        return {"inputs": inputs, "outputs": outputs} | own | self.facts, []

    def run(self, digest, arrays):
        return {}, self._simulator(digest).run(arrays)

    def dump(self, digest, arrays):
        """In int8, a board writes bare integers."""
        folder, manifest, part = self._find(digest)
        scales = get_backend(part.engine).scales(folder, manifest, part)
        records = self._simulator(digest).dump(arrays)
        layers = [
            scales[r.label].to_raw(r.array) if r.label in scales else r.array for r in records
        ]
        return [record.label for record in records], layers

    def close(self):
        with Client(self.address) as connection:
            connection.send_bytes(b"null")
        self._thread.join()
        self._listener.close()
        for executor in self._open.values():
            executor.close()
        self._scratch.cleanup()
