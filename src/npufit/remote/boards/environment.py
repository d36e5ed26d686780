"""The variables that a user has after logging in to the board.

A command over ssh or adb does not get them. The Milk-V Duo sets its library path in /etc/profile
(duo-buildroot-sdk, device/common/br_overlay). A toolkit's set_env.sh is often sourced in ~/.bashrc,
which on Debian and Ubuntu ends early unless the shell is interactive.
"""

import os
import shlex

from npufit.errors import NpufitError
from npufit.remote.boards.links import Link, last_words

_SETUP = "NPUFIT_BOARD_SETUP"
_SHELL = '"${SHELL:-sh}"'
_SECONDS = 60.0
# /etc/profile often sets PATH anew. What the user has set up for ssh's commands stays in front.
_KEEP_PATH = (
    'IFS=:; kept=; for entry in $before; do case ":$PATH:" in *":$entry:"*) ;; '
    "*) kept=$kept$entry:;; esac; done; PATH=$kept$PATH; unset IFS"
)


def log_in(link: Link, folder: str) -> str:
    """Stores them in `folder`, a shell word. Returns the commands that go there and set them."""
    # A login script may change the folder and PATH, so these two go by their whole paths.
    start = f'cd {folder} && export NPUFIT_VARIABLES="$PWD/variables" NPUFIT_SH="$(command -v sh)"'
    store = """"$NPUFIT_SH" -c 'export -p > "$NPUFIT_VARIABLES"'"""
    # A login script may start another program and never come to the command. Then nothing changes.
    link.shell(
        f"{start} && {store} && before=$PATH && {{ {_SHELL} -l -i -c {shlex.quote(store)}; "
        f". ./variables; {_KEEP_PATH}; {store}; }}",
        _SECONDS,
    )
    enter = f'cd {folder} && . ./variables && cd "${{NPUFIT_VARIABLES%/*}}"'
    if setup := os.environ.get(_SETUP):
        commands = shlex.quote(f"{setup} && {store}")
        said = link.shell(f"{enter} && {_SHELL} -c {commands}", _SECONDS)
        if said.status:
            reason = last_words(said.text) or f"status {said.status}"
            raise NpufitError(
                f"{_SETUP} fails on {link.address} ({reason}). Give a command that works in the "
                "board's shell, with whole paths."
            )
    return enter
