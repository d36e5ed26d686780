"""A board at the other end of a link, with a folder there that lasts as long as this does."""

import json
import os
import re
import secrets
import shlex
import signal
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from npufit import progress
from npufit.backends.worker import time_limit
from npufit.errors import NpufitError
from npufit.remote.boards.agent import ANSWER, BUNDLE, REQUEST
from npufit.remote.boards.environment import log_in
from npufit.remote.boards.links import Link, ShellResult, last_words, open_link
from npufit.remote.boards.messages import read_message, write_message
from npufit.remote.boards.packing import OLDEST_PYTHON, write_runtime
from npufit.runtime.manifest import MANIFEST, Manifest

_PYTHON, _RUNTIME = "NPUFIT_BOARD_PYTHON", "npufit.pyz"
_SECONDS_A_TASK, _SECONDS_TO_ANSWER = 600.0, 30.0
_BY_A_SIGNAL = 128
# Any Python can say this much.
_GREETING = (
    "import json, os, sys; disk = os.statvfs('.'); print('npufit-facts ' + json.dumps("
    "[sys.version_info[:2], os.getcwd(), disk.f_bavail * disk.f_frsize])); sys.stdout.flush(); "
    "import numpy"
)
_AGENT = (
    f"import sys; sys.path[0] = {_RUNTIME!r}; from npufit.remote.boards.agent import serve; serve()"
)


class BoardFault(NpufitError):
    """The board is there, and does not run this bundle."""


class Board:
    def __init__(self, link: Link, scratch: Path, name: str) -> None:
        self.address, self._link, self._scratch = link.address, link, scratch
        self._python = os.environ.get(_PYTHON) or "python3"
        # For those who share the board: a bundle stays there until the next one comes.
        self.lock = threading.Lock()
        self._make_folder(folder := f"{link.folder}/{name}")
        self._enter = log_in(link, folder)
        self._folder, self._free = self._greet()
        write_runtime(scratch / _RUNTIME)
        link.put(scratch / _RUNTIME, f"{self._folder}/{_RUNTIME}")

    def _make_folder(self, folder: str) -> None:
        link = self._link
        said = link.shell(f"mkdir -m 700 {folder}")
        if said.status:
            link.require_room(said)
            raise NpufitError(
                f"cannot make a folder on {self.address} ({last_words(said.text)}). Name one that "
                f"you can write to, as in --on {link.program}://BOARD/userdata."
            )

    def _greet(self) -> tuple[str, int]:
        """The folder's path, and the bytes that are free there."""
        link, wanted = self._link, ".".join(map(str, OLDEST_PYTHON))
        said = link.shell(f"{self._enter} && {shlex.join([self._python, '-c', _GREETING])}")
        other = f"or set {_PYTHON} here to the path of another Python on the board"
        found = re.search(r"npufit-facts (.*)", said.text)
        if not found:
            raise NpufitError(
                f"{self.address} cannot run {self._python} ({last_words(said.text)}). Install "
                f"Python {wanted} or later there, {other}. For a board without Python, use "
                "`npufit export`."
            )
        version, path, free = json.loads(found[1])
        if tuple(version) < OLDEST_PYTHON:
            raise NpufitError(
                f"{self.address} has Python {version[0]}.{version[1]}, and npufit's runtime needs "
                f"{wanted} or later. Install that there, {other}."
            )
        if said.status:
            raise NpufitError(
                f"{self._python} on {self.address} cannot import NumPy. Run `{self._python} -m pip "
                f"install numpy` there, {other}."
            )
        return str(path), int(free)

    def copy(self, folder: Path, manifest: Manifest) -> None:
        """What a board needs of the bundle, in place of the last one."""
        files = [
            folder / MANIFEST,
            *(manifest.checked_file(folder, n) for n in manifest.board_files),
        ]
        size = sum(path.stat().st_size for path in files)
        if size > self._free:
            raise self._link.full(
                f"the bundle takes {size / 1e6:.1f} MB, and {self._free / 1e6:.1f} MB are free"
            )
        progress.step(f"copying {size / 1e6:.1f} MB to {self.address}")
        self._link.shell(shlex.join(["rm", "-rf", f"{self._folder}/{BUNDLE}"]))
        for file in files:
            name = Path(os.path.relpath(file, folder))
            if ".." in name.parts:
                raise NpufitError(f"{file} is not a file of the bundle {folder}. Build it again.")
            self._link.put(file, f"{self._folder}/{BUNDLE}/{name.as_posix()}")

    def ask(self, task: str, more_seconds: float = 0, **arguments: object) -> dict[str, Any]:
        """One of the agent's tasks, on the bundle that was copied last."""
        link, limit = self._link, time_limit(_SECONDS_A_TASK) + more_seconds
        write_message(
            self._scratch / REQUEST, {"task": task, "limit": limit, "arguments": arguments}
        )
        link.put(self._scratch / REQUEST, f"{self._folder}/{REQUEST}")
        # Layer dumps go to the folder for temporary files, which is small on many boards.
        script = f'{self._enter} && TMPDIR="$PWD" '
        said = link.shell(
            script + shlex.join([self._python, "-c", _AGENT]), limit + _SECONDS_TO_ANSWER
        )
        if said.status:
            link.require_room(said)
            raise BoardFault(self._death(said, limit))
        link.get(f"{self._folder}/{ANSWER}", self._scratch / ANSWER)
        try:
            answer: dict[str, Any] = read_message(self._scratch / ANSWER)
        except (zipfile.BadZipFile, ValueError, KeyError) as error:
            raise link.lost(ShellResult(0, "its answer came in part")) from error
        if "error" in answer:
            link.require_room(ShellResult(0, said.text + answer["error"]))
            raise BoardFault(f"on {self.address}, {answer['error']}{_printed(said)}")
        return answer

    def _death(self, said: ShellResult, limit: float) -> str:
        number = said.status - _BY_A_SIGNAL
        if number == signal.SIGALRM:
            how = f"did not end in {limit:.0f} s. NPUFIT_TIMEOUT sets the limit."
        elif number == signal.SIGKILL:
            how = "was killed. The board may have too little memory for this model."
        else:
            how = (
                f"crashed (status {said.status}). Check that the vendor's runtime there is as new "
                "as the toolkit."
            )
        return f"on {self.address}, the run {how}{_printed(said)}"


def _printed(said: ShellResult) -> str:
    return f" The board printed: {last_words(said.text)}" if said.text.strip() else ""


@contextmanager
def connected(address: str) -> Iterator[Board]:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="npufit-")))
        link = stack.enter_context(closing(open_link(address, scratch)))
        progress.step(f"connecting to {address}")
        name = f"npufit-{secrets.token_hex(8)}"
        stack.callback(_tidy, link, name)
        yield Board(link, scratch, name)


def _tidy(link: Link, name: str) -> None:
    if link.reached:
        with suppress(NpufitError):  # the board may be gone
            link.shell(f"rm -rf {link.folder}/{name}", _SECONDS_TO_ANSWER)
