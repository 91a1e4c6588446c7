import math

import pytest

import npufit
from npufit.api.probing import ProbeOptions, probe_toolchain
from npufit.probing.exported import exported_forms
from npufit.probing.priority import stages
from npufit.probing.suite import CaseSelection, Suite
from npufit.rules.catalog import read_profile
from npufit.rules.schema import Scheme
from npufit.rules.target import Target
from tests.simulation.device import RUNNER
from tests.simulation.faults import Planted
from tests.simulation.slow import SlowStandIn
from tests.support import graph, model, run_cli, verdicts

PAD = '(float[1,8,20,20] x) => (y) <int64[8] p = {{0,0,1,1,0,0,1,1}}> {{ [it] y = Pad<mode="{}">(x, p) }}'


def run(device, *ops, form=("float",), **options):
    return probe_toolchain(device.session(), Target(), ProbeOptions(op=ops, form=form, quick=True, **options))


def predicted(path, text):
    return verdicts(graph(text), None, profiles=[read_profile(path)])["it"]


def failing(path, op):
    found = predicted(path, f"(float[1,9,9,9] x) => (y) {{ [it] y = {op}(x) }}").findings
    return [one.kind for one in found if one.fails]


def test_what_real_models_hold_runs_first():
    suite = Suite(CaseSelection(["Asin", "Pad", "Softmax"], is_quick=True), Scheme())
    cases = [case for family in suite.families for case in suite.first_round(family)]
    names = [case.name for stage in stages(cases, is_quantized_first=False) for case in stage]
    wanted = ["Softmax: plain", "Softmax: axis=1", "Pad: plain", "Softmax: form=int8", "Asin: plain", "Pad: mode=edge"]
    assert [name for name in names if name in wanted] == wanted and len(names) == len(cases)
    assert stages(cases, is_quantized_first=True)[0][0].name == "Softmax: form=int8"


def test_the_combinations_that_exporters_write_all_build_and_run_early():
    suite = Suite(CaseSelection(), Scheme())
    cases = suite.exported()
    assert len(cases) == len(list(exported_forms()))
    assert len(stages(cases, is_quantized_first=False)[0]) > 0.8 * len(cases)


def test_a_run_that_is_cut_short_says_nothing_of_what_it_has_not_reached(tmp_path):
    path, edge = tmp_path / "p.toml", Planted("Pad", "cpu", lambda op: op.attrs["mode"] == "edge")
    result = run(device := SlowStandIn(edge, places=True), "Pad", "Asin", minutes=0.25, pack=4, output=path)
    assert device.now <= 15 and result.unfinished == read_profile(path).unfinished
    assert (result.unfinished.not_reached, result.unfinished.partly_reached) == (["Asin"], ["Pad"])
    assert [predicted(path, PAD.format(mode)).placement for mode in ("constant", "edge")] == ["npu", "unknown"]
    assert "unfinished probe" in " ".join(npufit.check(model(PAD.format("edge")), profile=path).notes)
    assert "Not reached: Asin" in result.to_text()
    run(SlowStandIn(edge, places=True), "Pad", "Asin", output=path)
    assert predicted(path, PAD.format("edge")).placement == "cpu" and "unfinished" not in path.read_text()


def test_short_runs_keep_their_minutes_and_end_with_the_rules_of_a_long_one(tmp_path):
    faults = Planted("Abs", "zeros"), Planted("Exp", "cpu"), Planted("Neg", "crash"), Planted("Sin", "hang")
    ops, path = ("Abs", "Exp", "Neg", "Sin", "Tanh"), tmp_path / "p.toml"
    for _ in range(12):
        result = run(device := SlowStandIn(*faults, each=3, places=True), *ops, minutes=1.2, output=path)
        assert device.now <= 72 and not failing(path, "Tanh")
        if not result.unfinished:
            break
    whole = run(SlowStandIn(*faults, places=True), *ops)
    assert {rule.id for rule in read_profile(path).rule} == {one.rule.id for one in whole.rules}
    assert list(tmp_path.iterdir()) == [path]


def test_the_profile_is_current_during_the_run_and_a_fault_counts_once_it_is_confirmed(tmp_path):
    path, seen = tmp_path / "p.toml", []

    def look(graph):
        seen.extend([(bool(read_profile(path).rule), failing(path, "Abs"))] if path.exists() else [])
        return 0

    run(SlowStandIn(Planted("Abs", "zeros"), more=look), "Abs", "Exp", "Asin", output=path, pack=2)
    assert (True, []) in seen and seen[-1] == (True, ["wrong-result"])


def test_a_limit_on_partitions_is_never_written_as_a_fallback(tmp_path):
    path = tmp_path / "p.toml"

    def look(graph):
        assert not path.exists() or not any(rule.kind for rule in read_profile(path).rule)
        return 0

    result = run(SlowStandIn(places=True, most_on_npu=2, more=look), "Abs", "Exp", "Neg", "Tanh", output=path)
    assert set(result.totals) == {"right"}


def test_an_unfinished_run_overrides_earlier_rules_and_its_end_is_compared_with_them(tmp_path):
    path = tmp_path / "p.toml"
    run(SlowStandIn(Planted("Abs", "zeros"), Planted("Asin", "zeros")), "Abs", "Asin", output=path)
    assert run(SlowStandIn(), "Abs", "Asin", minutes=0.25, pack=1, output=path).unfinished
    assert (failing(path, "Abs"), failing(path, "Asin")) == ([], ["wrong-result"])
    result = run(SlowStandIn(), "Abs", "Asin", output=path)
    assert {one.subject for one in result.comparisons[0].differences} == {"Abs", "Asin"}
    assert not read_profile(path).rule


def test_a_hang_is_cut_short_from_the_first_pack_and_paid_for_only_a_few_times():
    result = run(device := SlowStandIn(Planted("Slice", "hang")), "Relu", "Slice", "Concat")
    assert [one.rule.ops for one in result.rules] == [["Slice"]] and result.presumed
    assert device.waits[0] < 70 and len(device.waits) <= 7 and sum(device.waits) < 330


def test_only_one_large_pack_is_waited_for_in_the_search_for_a_hang():
    sizes = []
    fault = Planted("Concat", "hang", lambda op: op.attrs["axis"] == 0 and sizes.append(len(op.graph.nodes)) is None)
    result = run(SlowStandIn(fault), "Concat", "Gemm", "MatMul", "Reshape", "Softmax")
    assert result.totals["crash"] and len({size for size in sizes if size > 8}) == 1


def test_a_case_that_crashes_only_in_company_does_not_keep_the_packs_small():
    sizes = []
    in_company = Planted("Tile", "crash", lambda op: op.attrs["repeats"][-1] == 5 and len(op.graph.nodes) > 3)
    device = SlowStandIn(in_company, more=lambda graph: sizes.append(len(graph.outputs)) or 0)
    result = run(device, "Add", "Concat", "Div", "Gather", "Mul", "Pad", "Sub", "Tile", "Transpose", pack=16)
    assert set(result.totals) == {"right"} and 16 in sizes[sizes.index(1, 2) :][:4]


def test_a_hang_of_the_very_first_call_takes_a_minute():
    device = SlowStandIn(more=lambda graph: math.inf if device.calls == 1 else 0)
    assert set(run(device, "Tanh").totals) == {"right"} and device.waits == [60]


@pytest.mark.parametrize(
    ("settings", "most_waits"), [({"start": 50}, 0), ({"start": 150}, 1), ({"each": 0.5, "a_node": 3}, 0)]
)
def test_a_slow_start_or_a_large_pack_is_no_hang(settings, most_waits):
    result = run(device := SlowStandIn(**settings), "Concat", "Slice", "Softmax")
    assert set(result.totals) == {"right"} and len(device.waits) == most_waits


def test_a_slow_operator_is_no_hang():
    device = SlowStandIn(more=lambda graph: 70 * any(node.op == "Slice" for node in graph.nodes))
    assert set(run(device, "Relu", "Slice").totals) == {"right"} and device.waits


def test_the_time_left_is_shown():
    tasks = []
    run(SlowStandIn(each=60), "Tanh", "Asin", "Pad", pack=4, progress=lambda task, *_: tasks.append(task))
    minutes = [int(task.split()[-3]) for task in tasks if task.endswith("min left")]
    assert minutes[0] > minutes[-1] >= 1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--runner", RUNNER, "--minutes", "0"], "above 0"),
        (["--runner", RUNNER, "--minutes", "nan"], "above 0"),
        (["--runner", RUNNER, "--minutes", "1e-9"], "before the first call"),
        (["--export", "suite", "--minutes", "5"], "Leave it out"),
    ],
)
def test_minutes_that_cannot_be_kept_are_refused(arguments, said):
    done = run_cli("probe", *arguments)
    assert (done.exit_code, said in done.stderr) == (2, True)
