"""A probe's compiled cases, run on a board."""

from pathlib import Path

from npufit.backends.protocol import Compilation
from npufit.files import file_hashes
from npufit.remote.boards.board import Board, BoardFault
from npufit.runtime.manifest import Manifest, Settings
from npufit.tensors.spec import Sample, TensorSpec
from npufit.version import __version__


class BoardTrials:
    """It remembers why the board refused each case that it did."""

    def __init__(self, board: Board, target: str, settings: Settings) -> None:
        self._board, self._target, self._settings = board, target, settings
        self.refusals: list[str] = []
        self.notices: list[str] = []

    def __call__(self, folder: Path, built: Compilation, sample: Sample) -> Sample | None:
        """The outputs. None: the board does not load or run it."""
        assert built.part is not None
        if not (folder / built.part.file).is_file():  # it built only beside another model
            return built.outputs[0]
        manifest = Manifest(
            npufit_version=__version__,
            source={},
            target=self._target,
            toolkit=self._settings.toolkit,
            compiled=True,
            settings=self._settings,
            inputs=tuple(TensorSpec(n, a.dtype.name, a.shape) for n, a in sample.items()),
            outputs=built.part.outputs,
            parts=(built.part,),
            tolerance=0.0,
            verification=[],
            files=file_hashes(folder),
        )
        manifest.write(folder)
        with self._board.lock:
            self._board.copy(folder, manifest)
            try:
                answer = self._board.ask("run", streams=[[sample]], core_mask=None)
            except BoardFault as fault:
                self.refusals.append(str(fault))
                return None
        self.notices = answer["notices"]
        outputs: Sample = answer["results"][0][0]
        return built.outputs[0] | outputs
