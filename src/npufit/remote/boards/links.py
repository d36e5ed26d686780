"""The way to a board: the system's own `ssh` or `adb`, with the user's settings for them."""

import re
import shlex
import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from npufit.errors import NpufitError

# No part starts with "-", so none can be taken for an option.
_SSH = re.compile(
    r"ssh://(?:(?P<user>\w[\w.@-]*)@)?(?:(?P<host>\w[\w.-]*)|\[(?P<v6>[0-9A-Fa-f:][\w:.%]*)\])"
    r"(?::(?P<port>\d{1,5}))?(?P<folder>/.*)?"
)
_ADB = re.compile(r"adb://(?P<serial>\w[\w.:-]*)?(?P<folder>/.*)?")
# An old adb passes on no exit status, and ssh's own cannot be told from the command's.
_STATUS = "npufit-status"
_NO_ROOM = re.compile("No space left|quota exceeded|File too large", re.IGNORECASE)
_LONGEST_SOCKET_PATH, _MOST_LETTERS = 80, 600


@dataclass(frozen=True)
class ShellResult:
    status: int
    # Both of its streams.
    text: str


class Link(ABC):
    """Paths on the board are absolute."""

    program: str
    # A shell word for where temporary files go.
    default_folder: str

    def __init__(self, address: str, folder: str | None, scratch: Path) -> None:
        self.address, self._scratch, self.reached = address, scratch, False
        self.folder = shlex.quote(folder) if folder and folder != "/" else self.default_folder
        if not shutil.which(self.program):
            raise NpufitError(f"--on {address} needs the program {self.program}. Install it.")

    @abstractmethod
    def _words(self, command: str) -> list[str]:
        """What runs a command in the board's shell."""

    @abstractmethod
    def put(self, file: Path, path: str) -> None: ...

    @abstractmethod
    def get(self, path: str, file: Path) -> None:
        """The file may start with what a login script printed."""

    def close(self) -> None:  # noqa: B027
        pass

    def shell(
        self, script: str, seconds: float | None = None, given: Path | None = None
    ) -> ShellResult:
        # The login shell may be of any kind, so it only starts sh.
        whole = f'( {script} ) 2>&1; echo "{_STATUS} $?"'
        said = self._run(self._words(f"sh -c {shlex.quote(whole)}"), seconds, given)
        found = re.search(rf"{_STATUS} (\d+)", said.text)
        if not found:
            raise self.lost(said)
        self.reached = True
        return ShellResult(int(found[1]), said.text[: found.start()])

    def _run(
        self,
        words: list[str],
        seconds: float | None = None,
        given: Path | None = None,
        taken: Path | None = None,
    ) -> ShellResult:
        # Files and not pipes, which a connection that stays open for the next call would hold.
        with ExitStack() as stack:
            log = stack.enter_context(tempfile.TemporaryFile(dir=self._scratch))
            try:
                status = subprocess.run(
                    words,
                    stdin=stack.enter_context(given.open("rb")) if given else subprocess.DEVNULL,
                    stdout=stack.enter_context(taken.open("wb")) if taken else log,
                    stderr=log,
                    timeout=seconds,
                ).returncode
            except subprocess.TimeoutExpired as error:
                raise NpufitError(
                    f"{self.address} gave no answer in {seconds:.0f} s. Check that the board is "
                    "still up; NPUFIT_TIMEOUT sets the limit."
                ) from error
            log.seek(0)
            return ShellResult(status, log.read().decode(errors="replace"))

    def lost(self, said: ShellResult) -> NpufitError:
        reason = last_words(said.text) or f"{self.program} ended with status {said.status}"
        if self.reached:
            return NpufitError(
                f"the connection to {self.address} was lost ({reason}). Check the board's power "
                "and its cable or network, and try again."
            )
        by_hand = shlex.join(self._by_hand())
        return NpufitError(f"cannot reach {self.address} ({reason}). Check that `{by_hand}` works.")

    @abstractmethod
    def _by_hand(self) -> list[str]: ...

    def require_room(self, said: ShellResult) -> None:
        if found := _NO_ROOM.search(said.text):
            raise self.full(found[0].lower())

    def full(self, reason: str) -> NpufitError:
        return NpufitError(
            f"the disk of {self.address} is full ({reason}). Make room there, or name a folder on "
            f"another disk, as in --on {self.program}://BOARD/userdata."
        )


class _Ssh(Link):
    program, default_folder = "ssh", '"${TMPDIR:-/tmp}"'

    def __init__(self, found: re.Match[str], scratch: Path) -> None:
        super().__init__(found[0], found["folder"], scratch)
        self._place = [
            *(["-l", found["user"]] if found["user"] else []),
            *(["-p", found["port"]] if found["port"] else []),
            *("--", found["host"] or found["v6"]),
        ]
        options = ["ConnectTimeout=20", "ServerAliveInterval=5", "ServerAliveCountMax=6"]
        # One connection serves all calls, so a password is asked for once.
        self._socket = scratch / "ssh"
        if re.fullmatch(rf"[\w/.-]{{1,{_LONGEST_SOCKET_PATH}}}", str(self._socket), re.ASCII):
            options += ["ControlMaster=auto", f"ControlPath={self._socket}", "ControlPersist=300"]
        self._ssh = ["ssh", "-T", *(word for option in options for word in ("-o", option))]

    def _words(self, command: str) -> list[str]:
        return [*self._ssh, *self._place, command]

    def _by_hand(self) -> list[str]:
        return ["ssh", *(word for word in self._place if word != "--")]

    def put(self, file: Path, path: str) -> None:
        folder, _, _ = path.rpartition("/")
        said = self.shell(
            f"mkdir -p {shlex.quote(folder)} && cat > {shlex.quote(path)}", None, file
        )
        if said.status:
            self.require_room(said)
            raise NpufitError(
                f"cannot write {path} on {self.address} ({last_words(said.text)}). Check the "
                "board's disk."
            )

    def get(self, path: str, file: Path) -> None:
        command = f"sh -c {shlex.quote(f'cat {shlex.quote(path)}')}"
        if (said := self._run(self._words(command), taken=file)).status:
            raise self.lost(said)

    def close(self) -> None:
        if self._socket.exists():
            with suppress(NpufitError):
                self._run([*self._ssh, "-O", "exit", *self._place], seconds=10)


class _Adb(Link):
    program = "adb"
    default_folder = '"$(test -d /data/local/tmp && echo /data/local/tmp || echo /tmp)"'

    def __init__(self, found: re.Match[str], scratch: Path) -> None:
        super().__init__(found[0], found["folder"], scratch)
        self._adb = ["adb", *(["-s", found["serial"]] if found["serial"] else [])]

    def _words(self, command: str) -> list[str]:
        return [*self._adb, "shell", command]

    def _by_hand(self) -> list[str]:
        return [*self._adb, "shell"]

    def put(self, file: Path, path: str) -> None:
        if (said := self._run([*self._adb, "push", str(file.absolute()), path])).status:
            self.require_room(said)
            raise self.lost(said)

    def get(self, path: str, file: Path) -> None:
        if (said := self._run([*self._adb, "pull", path, str(file.absolute())])).status:
            raise self.lost(said)


def open_link(address: str, scratch: Path) -> Link:
    if found := _SSH.fullmatch(address):
        return _Ssh(found, scratch)
    if found := _ADB.fullmatch(address):
        return _Adb(found, scratch)
    raise NpufitError(
        f"--on is {address!r}. Give ssh://[USER@]HOST[:PORT][/FOLDER] or adb://[SERIAL][/FOLDER]."
    )


def last_words(text: str) -> str:
    return " ".join(text.split())[-_MOST_LETTERS:]
