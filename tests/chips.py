"""What computes for the stand-ins of the boards' libraries, which are in stand_ins/.

A stand-in gets a compiled file alone, maybe in another process and another Python. It asks this
server, which finds the bundle of that file and runs the vendor's simulator.
"""

import io
import json
import tempfile
import threading
from multiprocessing.connection import Client, Listener
from pathlib import Path

import numpy as np

from npufit.backends.protocol import get_backend
from npufit.files import sha256
from npufit.runtime.manifest import MANIFEST, read_manifest

STAND_INS = Path(__file__).with_name("stand_ins")


class Chip:
    """`facts` go to the stand-in. With `runs`, that bundle is computed in place of any other."""

    def __init__(self, root):
        self.facts, self.runs, self.calls = {}, None, []
        self._root, self._open = root, {}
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
                arrays = [*np.load(io.BytesIO(connection.recv_bytes())).values()]
                self.calls.append(request)
                facts, arrays = getattr(self, request["do"])(request["digest"], arrays)
                np.savez(content := io.BytesIO(), *arrays)
                connection.send_bytes(json.dumps(facts).encode())
                connection.send_bytes(content.getvalue())

    def _find(self, digest):
        for folder in [self.runs] if self.runs else (e.parent for e in self._root.rglob(MANIFEST)):
            manifest = read_manifest(folder)
            for part in manifest.parts if (folder / "sim").is_dir() else ():
                if self.runs or sha256(folder / part.file) == digest:
                    return folder, manifest, part
        raise LookupError(digest)

    def _simulator(self, digest):
        if (key := (digest, self.runs)) not in self._open:
            folder, manifest, part = self._find(digest)
            self._open[key] = get_backend(part.engine).simulate(folder, manifest, part)
        return self._open[key]

    def describe(self, digest, _):
        folder, manifest, part = self._find(digest)
        inputs, outputs = ([vars(spec) for spec in specs] for specs, _ in part.sides)
        own = {"chip": manifest.settings.chip, "frames": manifest.settings.frame_places(part)}
        made = (folder / part.beside("sim/model.onnx")).read_bytes()
        own["loads"] = not any(each.encode() in made for each in self.facts.get("refuses", ()))
        return {"inputs": inputs, "outputs": outputs} | own | self.facts, []

    def run(self, digest, arrays):
        return {}, self._simulator(digest).run(arrays)

    def dump(self, digest, arrays):
        """In int8, a board writes bare integers."""
        folder, manifest, part = self._find(digest)
        scales = get_backend(part.engine).scales(folder, manifest, part)
        records = self._simulator(digest).dump(arrays)
        layers = [
            scales[e.label].to_raw(e.array) if e.label in scales else e.array for e in records
        ]
        return [each.label for each in records], layers

    def close(self):
        with Client(self.address) as connection:
            connection.send_bytes(b"null")
        self._thread.join()
        self._listener.close()
        for each in self._open.values():
            each.close()
        self._scratch.cleanup()
