"""Every built-in rule is well formed, whatever its family."""

import re
import runpy
from collections import Counter
from pathlib import Path

import onnx
import pytest

from npufit.graph import load
from npufit.prediction.check import check
from npufit.prediction.judge import CompiledRule
from npufit.rewrites.registry import all_rewrites
from npufit.rules import catalog
from npufit.rules.target import releases_of, resolve
from npufit.rules.versions import parse_version
from tests.targets.cases import one

FAMILIES = catalog.families()
RULES = [rule for name in FAMILIES for rule in catalog.built_in_rules(name)]
TARGETS = [
    resolve(device.name, tools)
    for family in FAMILIES.values()
    for device in family.device
    if not device.like
    for release in releases_of(family, device)
    for tools in release.previews + (release.tools or [release.version])
]
CONTRIB_OPS = {"SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"}


def test_rule_ids_are_unique_across_families_and_plainly_spelt():
    assert [rule_id for rule_id, uses in Counter(rule.id for rule in RULES).items() if uses > 1] == []
    assert [rule.id for rule in RULES if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)+", rule.id)] == []


def test_features_and_placeholders_resolve():
    for rule in RULES:
        compiled = CompiledRule(rule, is_users=False)
        in_advice = set(re.findall(r"\{([\w.]+)\}", rule.advice)) - {"node", "input"}
        for feature in {*re.findall(r"\{([\w.]+)\}", rule.message), *in_advice}:
            assert callable(compiled.reader(feature))


@pytest.mark.parametrize("name", FAMILIES)
def test_rules_name_only_what_exists(name):
    family, rules = FAMILIES[name], catalog.built_in_rules(name)
    named = {rule_id for rule in rules for rule_id in rule.overrides}
    named |= {rule_id for way in family.partitioning for rule_id in (way.over_limit_rule, way.trivial_rule) if rule_id}
    assert named <= {rule.id for rule in rules}
    assert {chip for rule in rules for chip in rule.devices} <= {device.name for device in family.device}
    assert {unit for rule in rules for unit in rule.units} <= {unit for chip in family.device for unit in chip.units}
    assert {rewrite for rule in rules for rewrite in rule.rewrites} <= set(all_rewrites())
    assert all(rule.source for rule in rules)


@pytest.mark.parametrize("name", ["tidl", "stm32n6"])
def test_operator_names_are_spelt_as_onnx_does(name):
    named = {op for rule in catalog.built_in_rules(name) for op in CompiledRule(rule, is_users=False).ops}
    assert {op for op in named if not onnx.defs.has(op)} <= CONTRIB_OPS


def test_every_rule_holds_for_some_release():
    def is_reachable(rule):
        chosen = (target for target in TARGETS if rule in catalog.built_in_rules(target.family_name))
        fitting = (target for target in chosen if not rule.devices or target.name in rule.devices)
        return any(rule.sdk.holds(parse_version(target.tools)) for target in fitting)

    assert [rule.id for rule in RULES if rule.sdk and not is_reachable(rule)] == []


@pytest.mark.parametrize("name", FAMILIES)
def test_releases_are_listed_oldest_first(name):
    builds = [
        parse_version(tools) for release in FAMILIES[name].release for tools in release.tools or [release.version]
    ]
    assert builds == sorted(set(builds))


def test_no_two_chips_share_a_name():
    for device in (device for family in FAMILIES.values() for device in family.device):
        assert {resolve(alias).name for alias in (device.name, *device.aliases)} == {device.name}


def test_a_dynamic_input_fails_on_every_ti_and_st_target():
    graph = load(one("1,8,H,W", "y = Conv(x, w)", 11, w=(8, 8, 3, 3)))
    for target in (target for target in TARGETS if target.vendor.folder.name in ("tidl", "stedgeai")):
        (finding,) = (one for one in check(graph, target).findings if one.rule.endswith("dynamic-shape"))
        assert finding.fails
        assert "--shape" in finding.advice


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(Path(__file__).parents[2] / "tools/generate_docs.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if not path.exists() or path.read_text("utf-8") != text]
    assert stale == [], "run: python tools/generate_docs.py"
