"""A worker process: imports a toolchain once, and forks for each job so that crashes stay apart.

This script runs in the vendor's Python, 3.8 or later, and imports nothing of npufit. Its argument
is a script whose `JOB` is a class. Requests and replies are lines of JSON on stdin and stdout:

    {"fork": PATH}                     forks a job in PATH, which logs to PATH/log.txt
    {"call": NAME, "arguments": {...}} a method of that job: {"ok": true} or {"error", "kind"}
    {"call": null}                     ends the job: {"exit": STATUS}, as when it crashes
"""

import gc
import json
import os
import runpy
import signal
import sys
import tempfile
import time
import traceback
from typing import Any, BinaryIO


def _reply(pipe: BinaryIO, **message: object) -> None:
    pipe.write(json.dumps(message).encode() + b"\n")


def _serve_job(job: Any, folder: str, requests: BinaryIO, replies: BinaryIO) -> None:
    os.chdir(folder)
    # Compilers write from native code, which only the descriptors catch.
    log = os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["TMPDIR"] = folder
    tempfile.tempdir = folder
    _reply(replies, ok=True)
    while (line := requests.readline()) and (request := json.loads(line))["call"]:
        try:
            getattr(job, request["call"])(**request["arguments"])
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            _reply(replies, error=str(error), kind=type(error).__name__)
        else:
            _reply(replies, ok=True)


def _wait(job: int, owner: int) -> int:
    """The job's exit status. If npufit dies first, all here dies too, even a job that hangs."""
    while os.getppid() == owner:
        ended, status = os.waitpid(job, os.WNOHANG)
        if ended:
            return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        time.sleep(0.01)
    os.killpg(0, signal.SIGKILL)
    return -signal.SIGKILL


def main(script: str) -> None:
    owner = os.getppid()
    # Unbuffered, as the server and its jobs take turns on them.
    requests, replies = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    gc.disable()  # what the import makes stays, and a collection would copy its pages in each fork
    try:
        job_class = runpy.run_path(script)["JOB"]
    except Exception as error:
        _reply(replies, error=str(error), kind=type(error).__name__)
        return
    gc.freeze()
    gc.enable()
    _reply(replies, ok=True)
    while line := requests.readline():
        # A job that is killed leaves its request unread, or half read. Its exit has answered that.
        if not line.startswith(b'{"fork"'):
            continue
        job = os.fork()
        if job == 0:
            try:
                _serve_job(job_class(), json.loads(line)["fork"], requests, replies)
            finally:
                os._exit(0)
        _reply(replies, exit=_wait(job, owner))


if __name__ == "__main__":
    main(sys.argv[1])
    os._exit(0)  # its owner is gone, and unloading a toolchain would take a core for a while
