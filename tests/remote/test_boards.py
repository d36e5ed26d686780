"""`--on` and the runtime as one file: a real sshd on this machine, whose only Python is 3.8."""

import getpass
import json
import os
import shlex
import shutil
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import npufit
from npufit.files import sha256
from npufit.remote.boards import board as board_module
from npufit.remote.boards.packing import runtime_files
from npufit.runtime.manifest import MANIFEST

from c_projects import ON_BOARD
from chips import STAND_INS
from decoders import decoder
from detectors import red_finder
from graphs import any_width, cell, make, operators, patch_embedding, small_net
from tails import sample, vocoder

pytestmark = pytest.mark.board("/usr/sbin/sshd", "ssh")
PYTHON, ENGINES = ON_BOARD / "bin" / "python3.8", ON_BOARD / "engines"
ADDRESS = "ssh://board"


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


class Board:
    def __init__(self, folder):
        self.folder, self.disk = folder, folder / "disk"
        for name in ("bin", "disk"):
            (folder / name).mkdir(parents=True)
        for name in ("sh", "cat", "mkdir", "rm"):
            (folder / "bin" / name).symlink_to(shutil.which(name))
        (folder / ".bash_profile").write_text(f"PATH={folder}/bin\n. ~/.profile\n")
        (folder / ".profile").touch()
        self.start_python_with("")
        self.set_up()

    def start_python_with(self, commands):
        script(self.folder / "bin" / "python3", f'{commands}\nexec {PYTHON} "$@"')

    def set_up(self, commands="", **variables):
        """What each login gets."""
        variables = {
            "PATH": self.folder / "bin",
            "TMPDIR": self.disk,
            "PYTHONPATH": ENGINES,
            "HOME": self.folder,
            "SHELL": shutil.which("bash"),
        } | variables
        words = shlex.join(f"{name}={value}" for name, value in variables.items())
        shell = f'exec /usr/bin/env -i LOGIN=$PPID {words} /bin/sh -c "$SSH_ORIGINAL_COMMAND"'
        script(self.folder / "login", f"{commands}\n{shell}")


@pytest.fixture
def board(tmp_path, monkeypatch):
    board, keys = Board(tmp_path / "board"), tmp_path / "keys"
    keys.mkdir()
    for name in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / name], check=True
        )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (keys / "sshd").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {keys}/host\nAuthorizedKeysFile {keys}/user.pub\n"
        f"StrictModes no\nPidFile none\nPasswordAuthentication no\n"
        f"ForceCommand exec {board.folder}/login\n"
    )
    (keys / "known").write_text(f"[127.0.0.1]:{port} {(keys / 'host.pub').read_text()}")
    (keys / "config").write_text(
        f"Host board\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nBatchMode yes\n"
        f"IdentityFile {keys}/user\nUserKnownHostsFile {keys}/known\n"
    )
    script(keys / "ssh", f'exec {shutil.which("ssh")} -F {keys}/config "$@"')
    monkeypatch.setenv("PATH", str(keys), prepend=":")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    with subprocess.Popen(["/usr/sbin/sshd", "-D", "-f", keys / "sshd"]) as board.server:
        while board.server.poll() is None:
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        yield board
        board.server.terminate()


@pytest.fixture
def bundle(save, tmp_path):
    return npufit.build(save(small_net(), "net.onnx"), "cpu", tmp_path / "it's a bundle").bundle


def test_verify_and_bench_leave_nothing_behind(board, bundle, cli):
    result = cli("verify", bundle, "--on", ADDRESS, "--json").json
    assert (result["verified"], result["comparisons"][0]["ran"]) == (True, "board")
    (row,) = npufit.bench(bundle, on=ADDRESS, seconds=0.1).results
    assert row.runs > 1
    assert not [*board.disk.iterdir()]


def test_a_dropped_connection(board, bundle, cli):
    board.start_python_with('case "$2" in *serve*) kill -9 $LOGIN; exit;; esac')
    outcome = cli("verify", bundle, "--on", ADDRESS)
    assert (outcome.status, f"the connection to {ADDRESS} was lost" in outcome.err) == (2, True)
    board.server.terminate()
    board.server.wait()
    assert "Check that `ssh board` works" in cli("verify", bundle, "--on", ADDRESS).err


def test_a_full_disk(board, bundle, cli):
    board.set_up("trap '' XFSZ; ulimit -f 16")
    outcome = cli("verify", bundle, "--on", ADDRESS)
    assert (outcome.status, f"the disk of {ADDRESS} is full" in outcome.err) == (2, True)
    assert not [*board.disk.iterdir()]


def test_what_a_board_lacks_is_named(board, bundle, cli):
    board.set_up(PYTHONPATH="")
    assert "onnxruntime is not installed" in cli("verify", bundle, "--on", ADDRESS).err
    (board.folder / "bin" / "python3").unlink()
    assert "use `npufit export`" in cli("verify", bundle, "--on", ADDRESS).err


def test_a_variable_names_the_boards_python(board, bundle, monkeypatch):
    (board.folder / "bin" / "python3").unlink()
    monkeypatch.setenv("NPUFIT_BOARD_PYTHON", str(PYTHON))
    assert npufit.verify(bundle, on=ADDRESS).verified


def test_the_run_has_the_variables_of_a_login(board, bundle):
    """The files are laid out as Ubuntu's. Only set_env.sh leads to the engine."""
    board.set_up(PYTHONPATH="")
    (board.folder / "set_env.sh").write_text(f'export PYTHONPATH={ENGINES} NOTE="it\'s\na"\n')
    (board.folder / ".profile").write_text("echo Welcome; cd /; . ~/.bashrc\n")
    (board.folder / ".bashrc").write_text(
        "case $- in *i*) ;; *) return;; esac\nsource ~/set_env.sh\n"
    )
    assert npufit.verify(bundle, on=ADDRESS).verified
    assert not [*board.disk.iterdir()]


def test_a_variable_sets_up_the_board(board, bundle, monkeypatch, cli):
    board.set_up(PYTHONPATH="")
    (board.folder / ".profile").write_text("exec sh\n")  # so the login gives nothing
    monkeypatch.setenv("NPUFIT_BOARD_SETUP", "source ~/set_env.sh")
    outcome = cli("verify", bundle, "--on", ADDRESS)
    assert (outcome.status, "set_env.sh: No such file" in outcome.err) == (2, True)
    (board.folder / "set_env.sh").write_text(f"export PYTHONPATH={ENGINES}\n")
    assert npufit.verify(bundle, on=ADDRESS).verified


def test_an_onnxruntime_that_is_too_old(board, save, tmp_path, cli):
    model = make("(float[1,4] x) => (float[1,4] y)", "y = Swish(x)", opset=24)
    bundle = npufit.build(save(model), "cpu", tmp_path / "b").bundle
    outcome = cli("verify", bundle, "--on", ADDRESS)
    assert (outcome.status, "too old for it: upgrade it" in outcome.err) == (2, True)


@pytest.mark.parametrize("address", ["board", "ssh://-oProxyCommand=x", "ftp://board"])
def test_a_bad_address(bundle, address):
    with pytest.raises(npufit.NpufitError, match="Give ssh://"):
        npufit.verify(bundle, on=address)


@pytest.fixture
def rockchip(board, chip):
    """With NumPy and the stand-in alone."""
    board.set_up(PYTHONPATH=f"{STAND_INS}:{STAND_INS / 'rockchip'}", STAND_IN_CHIP=chip.address)
    return chip


@pytest.mark.rknn
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_an_old_runtime_that_gets_a_layer_wrong(rockchip, save, tmp_path, cli, precision):
    def net():
        second = np.random.default_rng(1).normal(0, 0.3, (8, 8, 1, 1)).astype(np.float32)
        return make(
            "(float[1,3,8,8] x) => (float[1,8,8,8] y)",
            "[one] a = Conv<pads = [1,1,1,1]>(x, w) [max] b = MaxPool<kernel_shape = [3,3], "
            "pads = [1,1,1,1]>(a) [two] c = Conv(b, v) [three] y = Conv<pads = [1,1,1,1]>(c, u)",
            w=(8, 3, 3, 3),
            v=second,
            u=(8, 8, 3, 3),
        )

    inputs = {"x": np.random.default_rng(0).standard_normal((8, 1, 3, 8, 8), np.float32)}
    options = {"precision": precision, "inputs": inputs}
    built = npufit.build(save(net()), "rk3588", tmp_path / "good", **options)
    assert precision == "fp16" or built.int8.method == "by effect"
    assert npufit.verify(built.bundle, on=ADDRESS).verified
    good, bad = built.bundle, shutil.copytree(built.bundle, tmp_path / "bad")
    # The same build, with the rows of one layer's weights in reverse.
    model = onnx.load(file := bad / "sim" / "model.onnx")
    (name,) = [node.input[1] for node in model.graph.node if node.name == "two"]
    (weights,) = [own for own in model.graph.initializer if own.name == name]
    weights.raw_data = onnx.numpy_helper.to_array(weights)[::-1].tobytes()
    before = sha256(file)
    onnx.save(model, file)
    (bad / MANIFEST).write_text((bad / MANIFEST).read_text().replace(before, sha256(file)))
    rockchip.runs, rockchip.facts = bad, {"version": "1.5.2"}
    outcome = cli("verify", good, "--on", ADDRESS)
    assert (outcome.status, "first  two (Conv)" in outcome.out) == (1, True), outcome.out
    assert "runtime (1.5.2) is older than the toolkit" in outcome.out


@pytest.mark.rknn
def test_bench_times_the_plain_form_beside_the_fast(rockchip, save, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # where the stand-in finds the builds
    path, convs, copy = save(patch_embedding()), [], board_module.Board.copy

    def counting(self, folder, manifest):
        convs.append(operators(folder / "sim" / "model.onnx").count("Conv"))
        copy(self, folder, manifest)

    monkeypatch.setattr(board_module.Board, "copy", counting)
    bundle = npufit.build(path, "rk3588", tmp_path / "fast").bundle
    fast, plain = npufit.bench([bundle, path], on=ADDRESS, seconds=0.01).results
    assert (fast.name, plain.name) == (str(bundle), f"{path}, plain")
    assert min(fast.runs, plain.runs) > 0
    assert convs[0] > convs[1] == 2


@pytest.mark.rknn
def test_probe_marks_what_the_board_refuses(rockchip, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # where the stand-in finds the builds
    rockchip.facts = {"refuses": ["Softplus"]}
    npufit.probe("rk3588", tmp_path / "p.toml", operators=["Softplus"], on=ADDRESS)
    assert 'evidence = "board"' in (tmp_path / "p.toml").read_text()


def test_adb(bundle, tmp_path, monkeypatch):
    """Nothing here can be an Android device, so a script takes adb's three commands."""
    board = Board(tmp_path / "board")
    script(
        tmp_path / "adb",
        f"""test "$1 $2" = "-s abc:5555" || exit 1
        case $3 in
        shell) SSH_ORIGINAL_COMMAND=$4 {board.folder}/login | sed 's/$/\\r/';;
        *) mkdir -p "$(dirname "$5")" && cp "$4" "$5";;
        esac""",
    )
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert npufit.verify(bundle, on=f"adb://abc:5555{board.disk}").verified
    with pytest.raises(npufit.NpufitError, match="Check that `adb -s other shell` works"):
        npufit.verify(bundle, on="adb://other")


def old_python(*words):
    environment = {"PYTHONPATH": str(ENGINES), "ORT_DISABLE_TELEMETRY": "1"}
    return subprocess.run([PYTHON, *words], env=environment, capture_output=True, text=True)


def test_each_file_of_the_runtime_imports_with_numpy_alone(tmp_path):
    file = npufit.pack_runtime(tmp_path / "npufit.pyz").output
    package = Path(npufit.__file__).parent
    modules = [
        ".".join(path.relative_to(package.parent).with_suffix("").parts)
        for path in runtime_files()
        if path.suffix == ".py"
        and not path.stem.startswith(("onnxruntime", "cuda", "openvino", "tvm"))
    ]
    program = f"import sys; sys.path.insert(0, {str(file)!r}); import {', '.join(modules)}"
    assert subprocess.run([PYTHON, "-I", "-c", program], capture_output=True).stderr == b""


def test_predict_in_python_3_8(save, tmp_path):
    frame = np.zeros((128, 256, 3), np.uint8)
    frame[..., 0] = 255
    np.save(tmp_path / "frame.npy", frame)
    options = {"std": 255, "resize": "letterbox"}
    bundle = npufit.build(save(red_finder()), "cpu", tmp_path / "b", **options).bundle
    file = npufit.pack_runtime(tmp_path / "npufit.pyz").output
    done = old_python(file, "predict", bundle, "--inputs", tmp_path / "frame.npy", "--json")
    assert (done.returncode, done.stderr) == (0, "")
    assert len(json.loads(done.stdout)["results"][0]["detections"]) == 6 * 12


def test_each_kind_of_bundle_in_python_3_8(save, tmp_path):
    random, file = np.random.default_rng(0), npufit.pack_runtime(tmp_path / "npufit.pyz").output
    pictures = {"x": random.uniform(0, 1, (12, 1, 3, 8, 8))}
    kinds = [
        (cell(), "cpu", {"state": {"h": "h_out"}}),
        (any_width(), "cpu", {"shapes": {"x": [[1, 3, 8, 16], [1, 3, 8, 40]]}}),
        (decoder(mask=True), "cpu", {"max_length": 8}),
        (vocoder(), "rk3588", {"inputs": [sample(40), sample(90)], "compiler": False}),
        (small_net(), "cpu", {"precision": "int8", "inputs": pictures}),
    ]
    for number, (model, target, options) in enumerate(kinds):
        bundle = npufit.build(save(model), target, tmp_path / f"b{number}", **options).bundle
        done = old_python(file, "verify", bundle, "--json")
        assert (done.returncode, done.stderr) == (0, "")
    np.savez(tmp_path / "in.npz", **pictures)
    done = old_python(
        file,
        "run",
        bundle,
        "--inputs",
        tmp_path / "in.npz",
        "-o",
        tmp_path / "o.npz",
        "--dump",
        tmp_path / "d",
    )
    assert done.returncode == 0, done.stderr
    wanted = npufit.run(bundle, pictures).outputs["y"]
    np.testing.assert_allclose(np.load(tmp_path / "o.npz")["y"], wanted, atol=0.05)
