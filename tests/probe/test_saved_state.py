import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npufit.errors import InputError
from npufit.probing.measuring import ProbeState
from npufit.toolchain.journal import FORMAT, StateFile

FORMAT_1 = b'{"format":1,"run":"abc","version":"2.7","measured":{"Abs: plain":{"status":"wrong","score":3.5}}}'


def opened(path, content, run="abc"):
    path.write_bytes(content)
    return StateFile(path, ProbeState(FORMAT, run, "", {}), lambda _: None).state


def test_a_saved_state_serves_only_the_same_run(tmp_path):
    assert opened(tmp_path / "state", FORMAT_1).measured["Abs: plain"].score == 3.5
    assert not opened(tmp_path / "state", FORMAT_1, "another").measured


def test_a_later_format_is_named(tmp_path):
    with pytest.raises(InputError, match="format 2"):
        opened(tmp_path / "state", FORMAT_1.replace(b":1,", b":2,"))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, len(FORMAT_1)), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_state_opens_or_is_refused_with_a_remedy(tmp_path_factory, start, length, patch):
    try:
        state = opened(tmp_path_factory.getbasetemp() / "state", FORMAT_1[:start] + patch + FORMAT_1[start + length :])
    except InputError as error:
        assert "--restart" in str(error)
    else:
        assert state.run == "abc"
