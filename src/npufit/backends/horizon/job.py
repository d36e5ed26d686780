"""The calls to hb_mapper. This runs in its environment, and imports nothing of npufit."""

import os
import sys
from pathlib import Path

# It starts its own programs by name.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"

import hbdk.config  # noqa: F401  # each build would import it again
import numpy as np
from horizon_tc_ui import HB_ONNXRuntime
from horizon_tc_ui.hb_mapper import main as hb_mapper
from horizon_tc_ui.hb_model_modifier import cmd_main as hb_model_modifier

_COMMANDS = {"hb_mapper": hb_mapper, "hb_model_modifier": hb_model_modifier}


class Job:
    def command(self, words: list[str]) -> None:
        sys.argv, folder = words, Path.cwd()
        try:
            _COMMANDS[words[0]]()
        except SystemExit as end:
            if end.code:
                raise
        finally:
            os.chdir(folder)

    def open(self, model: str) -> None:
        self._session = HB_ONNXRuntime(model_file=model)

    def simulate(self, inputs: str, outputs: str, frames: list[int]) -> None:
        """Frames come as NHWC, and the model takes some as NCHW."""
        feeds = {}
        with np.load(inputs) as archive:
            for place, wanted in enumerate(self._session.get_inputs()):
                array = archive[str(place)]
                planar = place in frames and list(array.shape[1:]) != list(wanted.shape[1:])
                feeds[wanted.name] = array.transpose(0, 3, 1, 2) if planar else array
        np.savez(outputs, *self._session.run_direct(None, feeds))
