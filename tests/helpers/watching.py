import time


def soon(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
