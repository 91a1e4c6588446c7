from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper
from PIL import Image

from npufit.errors import InputError
from npufit.numerics.data import arrays
from npufit.numerics.data.inputs import read_inputs
from npufit.numerics.data.tables import parse_table
from npufit.vendors.stedgeai.validation import read_csv
from tests.support import graph

PICTURE = graph("(float[1,3,4,6] x) => (y) { y = Relu(x) }")
PLANES = graph("(uint8[1,1,4,4] luma, uint8[1,2,2,2] chroma) => (a, b) { a = Identity(luma) b = Identity(chroma) }")
X = np.arange(72, dtype=np.float32).reshape(1, 3, 4, 6)
LUMA, CHROMA = np.arange(16, dtype=np.uint8).reshape(1, 1, 4, 4), np.arange(50, 58, dtype=np.uint8).reshape(1, 2, 2, 2)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", x=X)
    np.savez("other.npz", image=X)
    np.savez("st.npz", m_inputs_1=X, c_outputs_1=X + 1)
    np.save("x.npy", X[0].astype(np.float64))
    np.save("last.npy", X.transpose(0, 2, 3, 1))
    (tmp_path / "x.pb").write_bytes(numpy_helper.from_array(X).SerializeToString())
    X.tofile("x.bin")
    X.astype(np.uint8).tofile("pixels.bin")
    X.astype(np.int16).tofile("short.bin")
    np.savetxt("x.csv", X.reshape(1, -1), delimiter=",", header="a comment")
    Image.fromarray(X[0].transpose(1, 2, 0).astype(np.uint8)).save("x.png")
    (tmp_path / "planes").mkdir()
    LUMA.tofile("planes/luma.bin")
    CHROMA.tofile("planes/chroma.bin")
    (tmp_path / "planes/.DS_Store").write_text("clutter")
    (tmp_path / "frames.bin").write_bytes((LUMA.tobytes() + CHROMA.tobytes()) * 2)
    np.savetxt("x.txt", X.reshape(-1, 6))
    np.savetxt("x.tensor", X.reshape(-1))
    (tmp_path / "renamed.bin").write_bytes((tmp_path / "x.npy").read_bytes())
    (tmp_path / "commas.csv").write_text("1,5\n" * X.size)
    (tmp_path / "broken.npy").write_text("text")


@pytest.mark.parametrize(
    "text",
    [
        "x.npz",
        "st.npz",
        "x.npy",
        "x=x.npy",
        "x.pb",
        "x.bin",
        "x.csv",
        "x.txt",
        "x.tensor",
        "renamed.bin",
        "pixels.bin",
        "short.bin,dtype=int16",
        "last.npy,nhwc",
        "x.png,scale=1",
    ],
)
def test_every_form_gives_the_same_feeds(text):
    (feeds,) = read_inputs(PICTURE, [text])
    np.testing.assert_array_equal(feeds["x"], X, strict=True)


def test_an_image_is_normalised_in_the_models_channel_order():
    (feeds,) = read_inputs(PICTURE, ["x.png,bgr,mean=1,2,3,scale=1/4"])
    np.testing.assert_allclose(feeds["x"], (X[:, ::-1] - np.reshape([1, 2, 3], (3, 1, 1))) / 4)


@pytest.mark.parametrize(
    ("source", "count"),
    [
        (["planes"], 1),
        (["planes/*.bin"], 1),
        (["chroma=planes/chroma.bin", "luma=planes/luma.bin"], 1),
        (["frames.bin"], 2),
    ],
)
def test_many_raw_inputs(source, count):
    samples = read_inputs(PLANES, source)
    assert len(samples) == count
    np.testing.assert_array_equal(samples[-1]["luma"], LUMA, strict=True)
    np.testing.assert_array_equal(samples[-1]["chroma"], CHROMA, strict=True)


def test_a_folder_or_a_stack_holds_samples_in_order(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/README.md").write_text("not a sample")
    for index in (10, 2, 1):
        np.save(f"set/frame{index}.npy", X + index)
    np.save("stack.npy", np.concatenate([X + 1, X + 2, X + 10]))
    for text in ("set", "stack.npy"):
        assert [feeds["x"].min() for feeds in read_inputs(PICTURE, [text])] == [1, 2, 10]


@pytest.mark.parametrize(
    ("subject", "text", "words"),
    [
        (PICTURE, "other.npz", "no array for input 'x'"),
        (PICTURE, "last.npy", ",nhwc"),
        (PICTURE, "x.png", "State how"),
        (PICTURE, "x.png,mean=1,2", "do not fit the channels"),
        (PICTURE, "x.png,std=0", "not usable"),
        (PICTURE, "short.bin", "dtype="),
        (PICTURE, "broken.npy", "Cannot read"),
        (PICTURE, "image=x.npy", "no input of the model"),
        (PICTURE, "missing.npy", "no such file"),
        (PICTURE, "~nobody-of-this-name/x.npy", "no such file"),
        (PICTURE, "commas.csv", "needs the shape"),
        (PLANES, "luma=planes/luma.bin", "no sample data for input 'chroma'"),
        (PLANES, "luma=planes/luma.bin,scale=-1", "cannot hold"),
    ],
)
def test_what_is_ambiguous_or_broken_is_refused(subject, text, words):
    with pytest.raises(InputError, match=words):
        read_inputs(subject, [text])


@given(
    st.lists(st.lists(st.integers(-128, 127), min_size=3, max_size=3), min_size=1, max_size=4),
    st.sampled_from([(",", "."), (";", ","), ("\t", ".")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_sts_csv_reads_back_however_it_was_saved(tmp_path_factory, rows, marks, encoding):
    header = ["# dtype=int8", f"# ({len(rows)}, 1, 3)/int8, min/max=[0, 1], scale=0.5 zp=-128, out", ""]
    lines = [marks[0].join(f"{code:.18e}".replace(".", marks[1]) for code in row) for row in rows]
    path = tmp_path_factory.mktemp("csv") / "n_val_c_outputs_1.csv"
    path.write_bytes("\r\n".join(header + lines).encode(encoding))
    array, grid = read_csv(path)
    assert (array[:, 0].tolist(), array.dtype, grid.step, int(grid.zero_point)) == (rows, np.int8, 0.5, -128)


@pytest.mark.parametrize(
    "text",
    [
        "0.5 -1 2\n3 4 5.5",
        "Run 3\na;b;c\n;;\n0,5;-1;2;\n3;4;5,5;",
        '"0,5","-1","2"\n"3","4","5,5"',
        "0,1,2\n0.5,-1,2\n3,4,5.5",
        ",0,1,2\n0,0.5,-1,2\n1,3,4,5.5",
        "```\n[[0.5, -1, 2],\n [3, 4, 5.5]]\n```",
        "\x1b[32m0.5\t\N{MINUS SIGN}1\t2\x1b[0m\n3\t4\t5.5",
    ],
)
def test_a_table_as_people_save_it(text):
    assert parse_table(text).tolist() == [[0.5, -1, 2], [3, 4, 5.5]]


@pytest.mark.parametrize("text", ["#DIV/0!,1,2\n3,4,5", "n/a,1,2\n3,4,5", "1,,2\n3,4,5", "1,2,3\n4,5", "1;2\n1.28,5;2"])
def test_no_row_with_a_bad_cell_is_dropped(text):
    with pytest.raises(ValueError, match="line"):
        parse_table(text)


@given(st.text('01.,;-e"#[ \t\nx', max_size=30))
def test_any_text_is_a_table_or_is_refused(text):
    with suppress(ValueError):
        assert parse_table(text).ndim == 2


@given(st.sampled_from(["x.npz", "x.npy", "x.pb"]), st.integers(0, 200), st.binary(min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_refused(name, position, damage):
    content = bytearray(Path(name).read_bytes())
    content[position : position + len(damage)] = damage
    Path(f"damaged-{name}").write_bytes(content)
    with suppress(InputError):
        assert read_inputs(PICTURE, [f"damaged-{name}"])[0]["x"].shape == X.shape


def test_a_large_archive_is_read_after_its_file_is_gone(monkeypatch):
    monkeypatch.setattr(arrays, "_HELD_BYTES", 0)
    readers = arrays.lasting_npz_readers(Path("x.npz"))
    Path("x.npz").unlink()
    np.testing.assert_array_equal(readers["x"](), X)
