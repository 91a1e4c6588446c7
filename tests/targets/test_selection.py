"""Chips, versions and profiles as users write them, and the commands that list them."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npufit.errors import InputError
from npufit.rules.catalog import families, read_profile
from npufit.rules.schema import VersionRange
from npufit.rules.target import resolve
from npufit.rules.versions import parse_version
from tests.support import run_cli

PROFILE = """format = 1
[[rule]]
id = "board-tanh"
ops = ["Tanh"]
kind = "crash"
message = "Tanh hangs."
evidence = "measured"
source = "our board"
"""


@pytest.fixture
def profile(tmp_path):
    def write(text=PROFILE, encoding="utf-8"):
        path = tmp_path / "board.toml"
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("TDA4VM", "tda4vm"), ("BeagleBone AI-64", "tda4vm"), ("AM69A", "tda4vh"), ("J722S", "am67a"), ("N6", "stm32n6")],
)
def test_sales_names(spelling, name):
    assert resolve(spelling).name == name


def test_an_unknown_chip_suggests_a_known_one():
    with pytest.raises(InputError, match="Did you mean stm32n6"):
        resolve("stm32n5")


@pytest.mark.parametrize(
    ("chip", "spelling", "sdk", "tools"),
    [
        ("tda4vm", "9.2", "9.2", "09_02_06_00"),
        ("tda4vm", "09.02", "9.2", "09_02_06_00"),
        ("tda4vm", "09_02_09_00", "9.2", "09_02_09_00"),
        ("tda4vm", "10", "10.0", "10_00_02_00"),
        ("stm32mp25", "v2.2.0-20266 2adc00962", "2.2", "2.2.0"),
        ("stm32n6", "4.0.1-20581", "4.0", "4.0.1"),
    ],
)
def test_sdk_spellings(chip, spelling, sdk, tools):
    target = resolve(chip, spelling)
    assert (target.sdk, target.tools) == (sdk, tools)


NEWEST_TIDL = families()["tidl"].release[-1].version


@pytest.mark.parametrize(
    ("chip", "sdk", "words"),
    [
        ("tda4vm", None, f"newest known is assumed: {NEWEST_TIDL}"),
        ("tda4vm", "8.0", "those of 8.6 stand in"),
        ("tda4vm", "99.0", f"rules of {NEWEST_TIDL} stand in"),
        ("am62a", "11.0", "rules of 10.1 stand in"),
        ("am67a", "8.6", "rules of 9.2 stand in"),
        ("stm32mp25", "3.0", "rules of 2.2 stand in"),
    ],
)
def test_a_stand_in_is_named(chip, sdk, words):
    assert any(words in note for note in resolve(chip, sdk).notes)


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.integers(0, 99), min_size=1, max_size=4))
def test_padded_and_dotted_versions_are_the_same(parts):
    assert parse_version("_".join(f"{part:02}" for part in parts)) == tuple(parts)
    assert parse_version(".".join(map(str, parts))) == tuple(parts)


@pytest.mark.parametrize("text", ["", "latest", "9..2", "9,2"])
def test_a_bad_version_is_refused(text):
    with pytest.raises(InputError, match="not a version"):
        parse_version(text)


def test_a_bound_takes_in_its_patch_releases():
    assert VersionRange(until="9.2").holds((9, 2, 9, 0))
    assert not VersionRange(before="9.2").holds((9, 2, 0))
    assert not VersionRange(since="09_02_07").holds((9, 2, 6, 0))
    assert VersionRange(since="9.2").holds((10, 0))


def test_a_profile_saved_on_windows_reads_the_same(profile):
    clean = read_profile(profile())
    assert read_profile(profile(PROFILE.replace("\n", "\r\n"), "utf-8-sig")) == clean
    assert read_profile(profile(PROFILE.replace("\n", "\r\n"), "utf-16")) == clean


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        (PROFILE.replace("ops =", "opps ="), "utf-8", "opps"),
        (PROFILE.replace('"crash"', '"hang"'), "utf-8", r"hang.*rule\[0\]\.kind"),
        (PROFILE.replace('source = "our board"', ""), "utf-8", "source"),
        (PROFILE.replace('"crash"', '"fallback"'), "utf-8", "needs placement"),
        (PROFILE.replace('["Tanh"]', "[Tanh]"), "utf-8", "not valid TOML.*line 4"),
        (PROFILE.replace("format = 1", "format = 2"), "utf-8", "Upgrade npufit"),
        (PROFILE + 'sdk = { since = "new" }', "utf-8", "'new' is not a version"),
        (PROFILE + "# caf\u00e9 board", "cp1252", "not UTF-8"),
    ],
)
def test_a_mistake_in_a_profile_is_named(profile, text, encoding, cause):
    with pytest.raises(InputError, match=cause):
        assert resolve("tda4vm", profiles=[profile(text, encoding)]).rules


def test_a_profile_replaces_and_disables_built_in_rules(profile):
    text = 'disable = ["tidl-softmax-*"]\n' + PROFILE.replace("board-tanh", "tidl-conv-kernel")
    rules = resolve("tda4vm", "9.2", profiles=[profile(text)]).rules
    assert [rule.source for rule in rules if rule.id == "tidl-conv-kernel"] == ["our board"]
    assert not [rule for rule in rules if rule.id.startswith("tidl-softmax-")]


def test_targets_lists_every_chip():
    entries = {entry["name"]: entry for entry in json.loads(run_cli("targets", "--json").stdout)["targets"]}
    assert {"tda4vm", "tda4vl", "tda4vh", "am62a", "am67a", "stm32n6", "stm32mp25", "stm32mp23"} <= set(entries)
    assert entries["stm32mp25"]["sdks"] == ["2.0", "2.2"]
    assert all(name in run_cli("targets").stdout for name in entries)
    assert "09_02_07_00" in run_cli("targets", "J784S4").stdout


def test_explain_takes_any_letter_case():
    result = json.loads(run_cli("explain", "N6_Neg-Returns-Zero", "--json").stdout)
    assert (result["rule"], result["kind"], result["rewrites"][0]) == (
        "n6-neg-returns-zero",
        "wrong-result",
        "neg-to-mul",
    )
    assert "td-p/815190" in run_cli("explain", "n6-neg-returns-zero").stdout


@pytest.mark.parametrize("typed", ["tidl-conv-kernal", "conv kernel"])
def test_explain_suggests_a_near_miss(typed):
    result = run_cli("explain", typed)
    assert result.exit_code == 2
    assert "tidl-conv-kernel" in result.stderr


def test_explain_reads_a_profile(profile):
    assert run_cli("explain", "board-tanh").exit_code == 2
    assert "Tanh hangs." in run_cli("explain", "board-tanh", "--profile", profile()).stdout


def test_the_listing_commands_load_no_onnx():
    script = """
import sys
from npufit.cli import npufit
for arguments in (["targets"], ["explain", "tidl-conv-kernel"]):
    npufit(arguments, standalone_mode=False)
sys.exit("onnx" in sys.modules or "numpy" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=False).returncode == 0
