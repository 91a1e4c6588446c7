"""The search, in four steps: normalise, list each operator's verified chains, select among them, verify the whole.

A cure that fails the last step is banned, and the selection is made again. An operator whose next cure fails
too is left as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from npufit.errors import InputError
from npufit.estimation import Costs
from npufit.graph import Graph, Op
from npufit.numerics.reference import Feeds
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import as_imported
from npufit.rewrites.reasons import Declined, Reason
from npufit.rewrites.sample_values import SampleValues
from npufit.search.cures import Cure
from npufit.search.equivalence import UNCHANGED, EquivalenceCheck
from npufit.search.every_sample import ruined_by_moving
from npufit.search.normal_forms import NormalForm, normal_forms, untouched
from npufit.search.objective import best_of, margin
from npufit.search.options import SearchOptions
from npufit.search.result import Equivalence
from npufit.search.selection import CureSelection, CureSelector, why_worse

_NOT_COMPARED = Equivalence("local-only", "Nothing was run.", compared=0.0)


@dataclass(frozen=True)
class SearchResult:
    cleanups: tuple[str, ...]
    selection: CureSelection
    equivalence: Equivalence
    ruin: Declined | None = None  # of an operator that the clean-ups alone take from the CPU

    @property
    def graph(self) -> Graph:
        """The selection's, as it is and no longer as it is planned to be."""
        graph = self.selection.graph
        return graph.copy(source=replace(graph.source, planned=None)) if graph.source.planned else graph


def search(graph: Graph, judge: Judge, options: SearchOptions, samples: Sequence[Feeds]) -> SearchResult:
    """The best equivalent graph that was found. It is no worse than `graph`, unless a rewrite is forced."""
    values = SampleValues(samples) if samples else None
    compare, original = EquivalenceCheck(graph, samples), CureSelection(as_imported(graph, judge).graph, judge)
    results = []
    for form in normal_forms(graph, judge, options):
        result = _verified(graph, form, CureSelector(form.graph, judge, options, values), compare, options)
        if result.equivalence.status == "differs":
            continue
        if not result.ruin and _is_no_worse(result.selection, original, options):
            return result
        results.append(result)
    if not results:
        detail = result.equivalence.detail
        raise InputError(f"Folding this model's constants changes it, so nothing was written. {detail}")
    sound = [one for one in results if not one.ruin] or results
    best = best_of(sound, lambda one: one.selection.score, Costs(judge.target), whole=options.whole)
    if options.forced:
        return best
    why = best.ruin or why_worse(best.selection.score, original.score, options)
    form, left_alone = untouched(graph), {node.name: why for node in graph.nodes}
    return SearchResult(form.cleanups, CureSelection(form.graph, judge, left_alone=left_alone), UNCHANGED)


def _verified(
    original: Graph, form: NormalForm, selector: CureSelector, compare: EquivalenceCheck, options: SearchOptions
) -> SearchResult:
    """Selects until no cure fails in the whole model. The result differs only if the clean-ups are to blame."""
    while True:
        selection = selector.best()
        if options.only_predicts:
            return SearchResult(form.cleanups, selection, _NOT_COMPARED)
        judge_cures = partial(compare.judge_cures, form.graph, selection.graph, selection.cures)
        is_unchanged = set(selection.graph.nodes) == set(original.nodes)
        equivalence, failed = (UNCHANGED, {}) if is_unchanged else judge_cures(selection.optional)
        needs_inputs = any(why.reason is Reason.NEEDS_INPUTS for why in failed.values())
        if needs_inputs and _only_faults_move_steps(selection, selector):
            equivalence, failed = judge_cures(optional=())
        ruined: dict[Op, Declined] = {}
        if compare.has_samples and not options.is_measured_later and not failed and equivalence.status != "differs":
            ruined = ruined_by_moving(original, selection, compare.samples)
            failed = {cure: why for op, why in ruined.items() for cure in _cures_that_move(op, selection)}
        if not failed:
            return SearchResult(form.cleanups, selection, equivalence, next(iter(ruined.values()), None))
        for cure, why in failed.items():
            selector.ban(cure, why)


def _only_faults_move_steps(selection: CureSelection, selector: CureSelector) -> bool:
    """Whether the outputs differ through the cures of faults alone. Those stay, and the others are not to blame."""
    optional = [cure.root for cure in selection.optional if cure.may_move_a_step]
    if not 0 < len(optional) < sum(cure.may_move_a_step for cure in selection.cures):
        return False
    without = selector.best(without=optional)
    return EquivalenceCheck(without.graph, ())(selection.graph).status != "differs"


def _cures_that_move(op: Op, selection: CureSelection) -> list[Cure]:
    """The cures that may have taken an operator from the CPU: those next to it, or else all that are optional."""
    neighbours = {selection.root(one.node) for one in (*op.producers, *op.consumers)}
    return [cure for cure in selection.optional if cure.root in neighbours] or selection.optional


def _is_no_worse(cleaned: CureSelection, original: CureSelection, options: SearchOptions) -> bool:
    """Mending a finding about the whole model counts as mending a fault."""
    before, after = (sum(rule.fails for rule in one.prediction.model_rules) for one in (original, cleaned))
    if after < before and cleaned.score.soundness <= original.score.soundness:
        return True
    costs, old = Costs(cleaned.judge.target), original.score
    if cleaned.score.predicted <= old.predicted and cleaned.score.ns <= old.ns + margin(old.ns, costs):
        return True
    return best_of([cleaned, original], lambda one: one.score, costs, whole=options.whole) is cleaned
