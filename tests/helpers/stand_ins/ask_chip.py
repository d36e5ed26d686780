"""A stand-in's call to helpers/chips.py. Like the stand-ins, this runs in Python 3.8 too."""

import hashlib
import io
import json
import os
from multiprocessing.connection import Client

import numpy as np


def ask(do, content, arrays=(), **more):
    request = {"do": do, "digest": hashlib.sha256(content).hexdigest(), **more}
    given = io.BytesIO()
    np.savez(given, *arrays)
    with Client(os.environ["STAND_IN_CHIP"]) as connection:
        connection.send_bytes(json.dumps(request).encode())
        connection.send_bytes(given.getvalue())
        facts = json.loads(connection.recv_bytes())
        return facts, list(np.load(io.BytesIO(connection.recv_bytes())).values())
