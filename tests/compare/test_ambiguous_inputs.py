"""Sample data is read rightly, or refused with its cause. It is never read as something else."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from npufit.errors import InputError
from npufit.numerics.data.inputs import read_inputs
from npufit.numerics.data.tables import parse_table
from tests.support import graph

RANDOM = np.random.default_rng(0)
SHAPE = (4, 1, 3, 8, 8)
NOISE, PIXELS = RANDOM.normal(size=SHAPE), RANDOM.integers(0, 256, SHAPE)
TOKENS = RANDOM.integers(0, 30_000, SHAPE)
PAIR = graph("(float[1,2] a, float[1,2] b) => (y) { y = Add(a, b) }")
CODES = graph("(int8[1,2] x) => (y) { y = DequantizeLinear(x, s, z) }", s=np.float32(1 / 255), z=np.int8(-128))


def taking(kind, shape="1,3,8,8"):
    return graph(f"({kind}[{shape}] x) => (y) {{ y = Identity(x) }}")


def read(subject, *texts):
    return np.stack([feeds["x"] for feeds in read_inputs(subject, texts)])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("kind", "stored", "values"),
    [
        ("float", "uint8", PIXELS),
        ("float", "uint8", PIXELS % 8 + 60),  # a grey scene, whose bytes make floats of ordinary size
        ("float", "uint8", PIXELS % 2),
        ("float", "int8", (NOISE * 20).round()),
        ("float", "int8", (NOISE[:1] * 20).round()),
        ("float", "float16", NOISE),
        ("float", "float16", np.ones(SHAPE)),
        ("float", "int16", PIXELS),
        ("float", "int32", TOKENS),
        ("float", "float64", NOISE),
        ("float", "float64", PIXELS),
        ("float16", "float32", NOISE),
        ("float16", "uint8", PIXELS),
        ("uint8", "float32", PIXELS),
        ("int8", "float32", PIXELS % 100),
        ("int32", "int64", TOKENS),
        ("int64", "int32", TOKENS),
    ],
)
def test_raw_data_of_another_type_is_refused_until_the_type_is_stated(kind, stored, values):
    values.astype(stored).tofile("x.bin")
    with pytest.raises(InputError, match=rf"x.bin is ambiguous.* {len(values)} of {stored}.*dtype="):
        read(taking(kind), "x.bin")
    np.testing.assert_allclose(read(taking(kind), f"x.bin,dtype={stored}"), values, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("float", NOISE),
        ("float", NOISE * 1e-9),
        ("float", PIXELS),
        ("float", PIXELS / 255),
        ("float", np.arange(768)),
        ("float", np.zeros(SHAPE)),
        ("float", np.ones(SHAPE)),
        ("float", PIXELS % 2 * np.finfo(np.float32).min),
        ("float", np.where(PIXELS < 80, np.nan, NOISE)),
        ("float", np.exp(-(np.linspace(-16, 16, 768) ** 2) / 2)),
        ("float16", NOISE),
        ("float16", PIXELS),
        ("uint8", PIXELS),
        ("uint8", PIXELS % 8 + 60),
        ("uint8", np.full(SHAPE, 64)),
        ("int16", NOISE * 3000),
        ("int32", TOKENS),
        ("int64", TOKENS),
        ("bool", PIXELS % 2),
    ],
)
def test_ordinary_raw_data_needs_no_type(kind, values):
    stored = values.astype(taking(kind).type("x").dtype).reshape(SHAPE)
    stored.tofile("x.bin")
    np.testing.assert_array_equal(read(taking(kind), "x.bin"), stored, strict=True)


@pytest.mark.parametrize("kind", ["uint8", "float"])
def test_six_raw_planes_need_no_type(kind):
    names = [f"{plane}{camera}" for camera in (0, 1) for plane in "yuv"]
    inputs = ", ".join(f"{kind}[1,1,8,8] {name}" for name in names)
    subject = graph(f"({inputs}) => (out) {{ out = Concat<axis=1>({', '.join(names)}) }}")
    frames = (NOISE.reshape(2, 6, 1, 1, 8, 8) * 9 + 128).astype(np.uint8).astype(subject.type("y0").dtype)
    frames.tofile("all.bin")
    Path("planes").mkdir()
    for at, name in enumerate(names):
        frames[:, at].tofile(f"planes/{name}.bin")
    for text in ("all.bin", "planes"):
        np.testing.assert_array_equal([list(feeds.values()) for feeds in read_inputs(subject, [text])], frames)


def test_bytes_for_a_model_that_quantises_to_int8_may_be_pixels_or_codes():
    subject = graph("(float[1,3,8,8] x) => (y) { y = QuantizeLinear(x, s, z) }", s=np.float32(0.5), z=np.int8(0))
    PIXELS[0].astype(np.uint8).tofile("x.bin")
    with pytest.raises(InputError, match="the int8 values that"):
        read(subject, "x.bin")
    np.testing.assert_array_equal(read(subject, "x.bin,dtype=int8")[0], PIXELS[0].astype(np.int8) / 2)
    np.testing.assert_array_equal(read(subject, "x.bin,scale=1/4")[0], PIXELS[0] / 4)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('5,"1,250",0.5', [5, 1250, 0.5]),
        ('"1,250","1,250,000"', [1250, 1_250_000]),
        ('"1,250.5","-2,500"', [1250.5, -2500]),
        ('"1,25,000",3', [125_000, 3]),
        ('"1,250","0,5"', [1.25, 0.5]),
        ("1.250,5;1.250;1,250", [1250.5, 1250, 1.25]),
        ("1.250;0.500", [1.25, 0.5]),
        ("1.250,2.500,3", [1.25, 2.5, 3]),
        ("1.250 2.500", [1.25, 2.5]),
        ("1 250;5;-1\u202f250,5", [1250, 5, -1250.5]),
        ("1'250,1\u2019250.5", [1250, 1250.5]),
        ("count\n5\n1 250\n-3", [5, 1250, -3]),
        ("1\xa0250\n2\xa0500", [1250, 2500]),
        ("1 250", [1, 250]),
        ("3\n0,5", [3, 0.5]),
        ("gain\n-\n\uff10\uff0e\uff15\n2", [0.5, 2]),
    ],
)
def test_the_file_settles_its_separators(text, values):
    assert parse_table(text).ravel().tolist() == values


@pytest.mark.parametrize(
    ("text", "line", "value"),
    [
        ('5,"1,250",-3', 1, "1,250"),
        ("a;b\n5;6\n1,250;7", 3, "1,250"),
        ("5;1.250;-3", 1, "1.250"),
        ("5\t1.250\t-3", 1, "1.250"),
        ("5\n1,250", 2, "1,250"),
        ("0.5;0,5;1,250", 1, "1,250"),
        ("5,1,050,-3", 1, "1,050"),
        ("0,5 100,5", 1, "5 100"),
    ],
)
def test_what_the_file_leaves_open_is_refused_with_its_line_and_value(text, line, value):
    Path("x.csv").write_text(text, "utf-8")
    with pytest.raises(InputError, match=f"line {line} holds '{value}'.*thousands separator"):
        read(taking("float", "3"), "x.csv")


@pytest.mark.parametrize(("mark", "value"), [("point", 1250), ("comma", 1.25)])
def test_the_user_can_state_the_decimal_mark(mark, value):
    Path("x.csv").write_text('5,"1,250",-3', "utf-8")
    assert read(taking("float", "3"), f"x.csv,decimal={mark}").tolist() == [[5, value, -3]]


@given(
    st.lists(st.integers(-(10**10), 10**10), min_size=2, max_size=6),
    st.sampled_from([",.", ".,", " ,", "\xa0,", "'.", " ."]),
    st.sampled_from([0, 2, 3]),
    st.sampled_from(";\t"),
)
def test_a_spreadsheets_numbers_are_right_or_refused(whole, marks, decimals, separator):
    values = [one / 10**decimals for one in whole]
    text = separator.join(f"{one:,.{decimals}f}".translate(str.maketrans(",.", marks)) for one in values)
    is_as_programs_write = marks == ".," and not decimals and separator == "\t" and max(map(abs, whole)) < 10**6
    try:
        assert is_as_programs_write or parse_table(text).ravel().tolist() == values
    except ValueError as error:
        assert "thousands separator" in str(error)


@pytest.mark.parametrize(
    ("kind", "shape", "text", "words"),
    [
        ("float", "1,2,3", "1,2\n3,4\n5,6", "Transpose"),
        ("float", "3", "n/a,n/a,2\n3,4,5", "line 1 holds 'n/a'"),
        ("float", "1", "gain\nabout 5\n6", "line 2 holds 'about 5'"),
        ("float", "1", "5,checked\n6,checked", "neither names nor numbers"),
        ("float", "1", "gain", "no line of numbers"),
        ("int64", "2", "9007199254740993,1", "too large"),
    ],
)
def test_a_table_that_would_give_other_values_is_refused(kind, shape, text, words):
    Path("x.csv").write_text(text, "utf-8")
    with pytest.raises(InputError, match=words):
        read(taking(kind, shape), "x.csv")


@pytest.mark.parametrize("other", ["b.csv", "b.f32", "b.heic", "more/b.npy"])
def test_no_sample_of_a_folder_is_passed_over(other):
    Path("set/more").mkdir(parents=True)
    np.save("set/a.npy", np.float32([1, 2]))
    for note in ("README.md", "labels.txt", "classes.csv"):
        Path("set", note).write_text("cat,dog\n", "utf-8")
    assert len(read(taking("float", "2"), "set")) == 1
    content = {"b.csv": b"3,4", "b.f32": np.float32([3, 4]).tobytes()}.get(other, Path("set/a.npy").read_bytes())
    Path("set", other).write_bytes(content)
    with pytest.raises(InputError, match=f"{other} looks like a sample too"):
        read(taking("float", "2"), "set")


def test_linked_folders_are_read_and_a_broken_link_is_named():
    for folder in ("set/a", "elsewhere"):
        Path(folder).mkdir(parents=True)
        np.save(f"{folder}/x.npy", np.float32([1, 2]))
    Path("set/b").symlink_to("../elsewhere")
    Path("set/loop").symlink_to(".")
    assert len(read(taking("float", "2"), "x=set")) == 2
    Path("set/a/y.npy").symlink_to("gone.npy")
    with pytest.raises(InputError, match=r"y\.npy"):
        read(taking("float", "2"), "set")


def test_no_further_array_or_picture_of_a_file_is_dropped():
    np.savez("numbered.npz", *NOISE)
    with Path("appended.npy").open("wb") as stream:
        for sample in NOISE:
            np.save(stream, sample)
    Image.new("RGB", (8, 8)).save("pages.tif", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    for text, words in (
        ("numbered.npz", "'arr_1' would be left"),
        ("appended.npy", "several"),
        ("pages.tif", "several"),
    ):
        with pytest.raises(InputError, match=words):
            read(taking("float"), f"{text},scale=1")
    np.savez("labelled.npz", NOISE, np.arange(4))
    assert len(read(taking("float"), "labelled.npz")) == 4


def test_a_file_never_goes_to_another_input_than_it_is_named_after():
    Path("set").mkdir()
    for name in ("set/a.npy", "set/b.npy", "own.npy"):
        np.save(name, np.float32([[1, 2]]))
    with pytest.raises(InputError, match="named after input 'a'"):
        read_inputs(PAIR, ["a=own.npy", "set"])


def test_all_samples_of_a_quantised_input_are_read_alike():
    np.save("x.npy", np.float32([[0, 1], [0.2, 1]]))
    assert read(CODES, "x.npy").tolist() == [[[-128, 127]], [[-77, 127]]]
    np.save("x.npy", np.float32([[80.5, 200]]))
    with pytest.raises(InputError, match="far outside"):
        read(CODES, "x.npy")
