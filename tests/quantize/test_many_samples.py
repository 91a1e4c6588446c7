"""Large sample files are read a sample at a time."""

import tracemalloc

import numpy as np
import pytest

from npufit.errors import InputError
from npufit.numerics.data import arrays
from npufit.numerics.data.inputs import open_inputs
from tests.support import graph

SUBJECT = graph("(float[1,3,64,64] x) => (y) { y = Relu(x) }")
DATA = np.random.default_rng(0).standard_normal((60, 3, 64, 64), np.float32)
WRITERS = {
    "a.npz": lambda path: np.savez(path, x=DATA),
    "wide.npz": lambda path: np.savez(path, DATA.astype(">f8").reshape(60, -1)),
    "a.npy": lambda path: np.save(path, DATA[:, None]),
    "folder": lambda path: [path.mkdir(), *(np.save(path / f"{at:02}.npy", one) for at, one in enumerate(DATA))],
}


@pytest.fixture(autouse=True)
def every_file_is_large(monkeypatch):
    monkeypatch.setattr(arrays, "_HELD_BYTES", 0)


@pytest.mark.parametrize("name", WRITERS)
def test_all_samples_come_back_and_few_are_held(name, tmp_path):
    WRITERS[name](tmp_path / name)
    open_inputs(SUBJECT, [str(tmp_path / name)])  # so that whatever it imports is loaded
    tracemalloc.start()
    samples = open_inputs(SUBJECT, [str(tmp_path / name)], held_bytes=2 * DATA[0].nbytes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < DATA.nbytes / 3
    np.testing.assert_array_equal([feeds["x"][0] for feeds in samples], DATA)


@pytest.mark.parametrize("name", ["a.npz", "a.npy"])
def test_damage_late_in_a_file_is_bad_input(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    data = path.read_bytes()
    path.write_bytes(data[:-5000] + (bytes(4) + data[-4996:] if name == "a.npz" else b""))
    with pytest.raises(InputError, match="Cannot read"):
        open_inputs(SUBJECT, [str(path)])
