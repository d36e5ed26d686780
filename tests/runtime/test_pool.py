import numpy as np
import pytest

import npufit

from graphs import normal_inputs, run, small_net


@pytest.fixture
def built(save, tmp_path):
    path = save(small_net())
    return path, npufit.build(path, "cpu", tmp_path / "bundle").bundle


def test_a_camera_may_fill_one_buffer_again_and_again(built):
    path, bundle = built
    frames, buffer, read = [normal_inputs(path, n)["x"] for n in range(12)], {}, []

    def camera():
        for frame in frames:
            buffer.setdefault("x", frame.copy())[...] = frame
            read.append(frame)
            yield buffer

    with npufit.load_pool(bundle, workers=2) as pool:
        for number, outputs in enumerate(pool.map(camera())):
            assert len(read) <= number + 3
            np.testing.assert_allclose(
                outputs["y"], run(path, {"x": frames[number]})["y"], atol=1e-5
            )
    assert number == 11


def test_a_failed_call_does_not_cost_a_worker(built):
    path, bundle = built
    with npufit.load_pool(bundle) as pool:
        with pytest.raises(npufit.NpufitError, match="'x'"):
            pool.submit({"x": np.ones(3)}).result()
        assert (pool.workers, [*pool.submit(normal_inputs(path)).result(60)]) == (1, ["y"])
    with pytest.raises(npufit.NpufitError, match="closed"):
        pool.submit(normal_inputs(path))
    with pytest.raises(npufit.NpufitError, match="Give 1 or more"):
        npufit.load_pool(bundle, workers=0)
