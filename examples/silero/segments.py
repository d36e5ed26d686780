"""Prints where a recording has speech, or writes its steps for `npufit build --inputs`."""

import argparse
import wave
from collections.abc import Iterable, Iterator

import numpy as np

import npufit

RATE, STEP, CONTEXT = 16000, 512, 64
# Speech starts above the first chance, and ends below the second.
STARTS, ENDS = 0.5, 0.35


def steps_of(path: str) -> np.ndarray:
    """Each step also sees the end of the one before it."""
    with wave.open(path) as file:
        if (file.getframerate(), file.getsampwidth(), file.getnchannels()) != (RATE, 2, 1):
            raise SystemExit(f"{path} must have 16 kHz, 16 bits and one channel.")
        sound = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
    sound = np.pad(sound, (CONTEXT, -len(sound) % STEP))
    return np.lib.stride_tricks.sliding_window_view(sound, CONTEXT + STEP)[::STEP, None]


def segments(chances: Iterable[float]) -> Iterator[tuple[float, float]]:
    start = None
    for step, chance in enumerate([*chances, 0.0]):
        if start is None and chance > STARTS:
            start = step
        elif start is not None and chance < ENDS:
            yield start * STEP / RATE, step * STEP / RATE
            start = None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording")
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--steps", help="the .npz to write")
    job.add_argument("--bundle")
    given = parser.parse_args()
    steps = steps_of(given.recording)
    if given.steps:
        np.savez(given.steps, input=steps)
        return
    with npufit.load(given.bundle) as model:
        stream = model.stream()
        for start, end in segments(stream.run({"input": step})["output"].item() for step in steps):
            print(f"{start:7.3f} to {end:7.3f}")


if __name__ == "__main__":
    main()
