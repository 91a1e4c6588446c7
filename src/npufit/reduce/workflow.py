"""The steps of a reduction: see the fault, find its operators, take the user's data out, shrink, write the bundle."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from npufit.errors import InputError
from npufit.files import output_folder
from npufit.graph import Graph
from npufit.numerics.reference import Feeds
from npufit.numerics.samples import random_inputs
from npufit.reduce import trust
from npufit.reduce.branches import opened
from npufit.reduce.bundle import write_shown
from npufit.reduce.candidate import Candidate
from npufit.reduce.faults import CheckCommand, Fault, Observation
from npufit.reduce.folder import check_folder
from npufit.reduce.journal import Journal
from npufit.reduce.messages import Vocabulary, with_names_replaced
from npufit.reduce.naming import neutral_names, renamed
from npufit.reduce.operators import OperatorSearch
from npufit.reduce.parts import Parts
from npufit.reduce.result import History, ReduceResult
from npufit.reduce.search import apply_all_that_hold
from npufit.reduce.settings import Dependence, simplify, with_plain_values
from npufit.reduce.sizes import shrink
from npufit.reduce.synthetic import Stored, secrets, with_synthetic
from npufit.reduce.trials import FLAKY_TRIES, FlakyError, OutOfCallsError, Shown, Trials
from npufit.reduce.trust import NothingToResumeError, UselessCheckError
from npufit.targets.target import Target

MAX_SHRUNK_OPERATORS = 40
LEAST_CALLS = 4  # the whole model, synthetic values, neutral names and the repeat
_ATTEMPTS = 3  # each after the first follows an answer that the check took back


@dataclass(frozen=True)
class Options:
    shrink: bool = True
    anonymize: bool = False
    repeat: int = 1  # tries before a candidate counts as free of the fault
    max_calls: int | None = None
    restart: bool = False
    protected: Collection[Path] = ()  # the user's input files, besides the model

    def __post_init__(self) -> None:
        if self.repeat < 1 or (self.max_calls is not None and self.max_calls < LEAST_CALLS):
            raise InputError(f"repeat must be at least 1, and max_calls at least {LEAST_CALLS}.")


def reduce(
    graph: Graph,
    fault: Fault,
    folder: Path,
    *,
    feeds: Feeds | None = None,
    target: Target | None = None,
    options: Options | None = None,
    tell: Callable[[str], None] = lambda _: None,
) -> ReduceResult:
    """Write into `folder` the smallest model found that has the same fault as `graph`."""
    options, target = options or Options(), target or Target()
    check_folder(folder, [*graph.source.files, *options.protected])
    parts = Parts(graph, feeds or random_inputs(graph), synthetic=() if feeds else graph.inputs)
    fault.prepare(parts)
    settings = (target.name, target.tools, options.shrink, options.anonymize, options.repeat)
    run = repr((parts.whole().digest, fault.identity, *settings))
    with output_folder(folder):
        journal = Journal(folder, hashlib.sha256(run.encode()).hexdigest(), tell, restart=options.restart)
        reduction = _Reduction(parts, Trials(fault, journal, tell, options.repeat), target, options)
        try:
            shown = reduction.run(graph.source.files)
        except NothingToResumeError:  # unlike a board that dropped out, whose answers stay saved
            journal.discard()
            raise
        setup = fault.setup(target)
        if options.anonymize:  # such as a deny list
            names = Vocabulary(graph).names
            setup.options = {key: value for key, value in setup.options.items() if value not in names}
        result = write_shown(folder, shown, reduction.history, setup, target)
        journal.discard()
    return result


class _NoFaultError(NothingToResumeError, InputError):
    """The whole model does not show the fault."""


class _Reduction:
    def __init__(self, parts: Parts, trials: Trials, target: Target, options: Options) -> None:
        self._parts, self._trials, self._options = parts, trials, options
        self._target = target
        self._search = OperatorSearch(parts, trials, target)
        self._findings: list[Dependence] = []
        self._notes: list[str] = []  # of the latest attempt
        self.history = History(operators_before=len(parts.operators))
        if parts.run_error:
            self.history.notes.append(
                "ONNX Runtime cannot run the whole model, so cut edges were fed random values and not recorded ones."
            )

    @property
    def _best(self) -> Candidate:
        assert self._trials.best
        return self._trials.best.candidate

    def run(self, files: Sequence[Path]) -> Shown:
        trials, history = self._trials, self.history
        self._see_fault(files)
        self._find_reproducer()
        assert trials.best
        shown = trials.best
        if shown.observation.answer.kind == "wrong-result" and shown.observation.outputs is None:
            # The saved state holds no values, so after a resume the device's outputs are fetched once more.
            shown = Shown(shown.candidate, trials.once(shown.candidate, "its outputs again"))
            if shown.observation.answer.verdict != "shows":
                raise UselessCheckError("The fault is gone since the run was interrupted. Run reduce again.")
        names = {old: new for new, old in shown.candidate.old_names.items()}
        history.depends_on = [finding.in_words(names) for finding in self._findings]
        shown = self._without_old_names(shown, names) if self._options.anonymize else shown
        history.notes += [*self._notes, *self._search.notes]
        history.calls, history.flaky = trials.calls, trials.is_flaky
        history.times_shown, history.times_tried = trials.tally(shown.candidate)
        if trials.other_failures and shown.observation.answer.kind != "wrong-result":
            history.notes.append(
                f"{trials.other_failures} of the calls failed in another way, and did not count as this fault. "
                "If they were this fault, say what it prints with --match."
            )
        return shown

    def _find_reproducer(self) -> None:
        """Leaves in `trials.best` a candidate that has shown the fault more than once."""
        trials = self._trials
        for _ in range(_ATTEMPTS):
            self._findings, self._notes = [], []
            try:
                self._make_small()
                if self._options.anonymize:
                    self._anonymize()
                trials.confirm_best()
            except FlakyError:
                self._distrust()
                if not self._search.go_back():
                    break
            else:
                if trials.is_flaky:  # asked often enough, a check with false alarms fails any model
                    trust.refuse_blind_check(trials)
                return
        raise UselessCheckError(
            "The check is too flaky: no model fails it reliably. Make it repeat the test by itself."
        )

    def _distrust(self) -> None:
        self._trials.distrust()
        trust.refuse_blind_check(self._trials)

    def _see_fault(self, files: Sequence[Path]) -> None:
        trials, whole = self._trials, self._parts.whole()
        fault = trials.fault
        if trials.shows(whole, "the whole model"):
            return
        if not fault.is_manual and self._options.repeat == 1 and trials.shows_on_retry(whole, "the whole model again"):
            self._distrust()
            return
        assert trials.latest
        if trials.latest.verdict == "other":
            seen = trials.latest.message or trials.latest.ending or trials.latest.kind
            raise _NoFaultError(f"The model fails, but not in the way asked for: {seen}. Check --match and --fault.")
        if self._search.find_masked_layer():
            return
        if isinstance(fault, CheckCommand) and files and fault.fails_on_file(files[0], whole):
            trials.calls += 1
            if any(trials.shows_on_retry(whole, "the whole model again") for _ in range(FLAKY_TRIES - 2)):
                self._distrust()
                return
            raise _NoFaultError(
                "The check fails on your file, but not on the same graph with pinned shapes and without metadata. "
                "So one of those is the fault; `npufit check` may name it."
            )
        raise _NoFaultError(
            f"The model does not show the fault, so there is nothing to reduce. {fault.advice} "
            "If the fault comes and goes, add --repeat 5."
        )

    def _make_small(self) -> None:
        trials, options = self._trials, self._options
        held_back = 2 + options.anonymize  # for synthetic values, the repeat and neutral names
        trials.call_limit = options.max_calls and options.max_calls - held_back
        try:
            self._search.run()
            while options.shrink and self._open_branch():
                self._search.run()
            self._hide_secrets()
            if not trials.has_passed:
                trust.refuse_blind_check(trials)
            self._search.repeat_doubtful()
            if options.shrink:
                self._shrink()
        except OutOfCallsError:
            self.history.complete = False
            self._notes.append("The limit on calls was reached, so a smaller reproducer may exist.")
            trials.call_limit = None
            self._shows_with_synthetic(secrets(self._best))
        finally:
            trials.call_limit = None

    def _open_branch(self) -> bool:
        trials = self._trials
        if trials.first is None or trials.first.kind == "fallback":  # that fault is the If's own placement
            return False
        for label, candidate in opened(self._best):
            if trials.shows(candidate, label):
                parts = Parts(candidate.graph, candidate.feeds, synthetic=candidate.synthetic)
                trials.fault.prepare(parts)
                trials.forget_suspects()
                self._search = OperatorSearch(parts, trials, self._target)
                return True
        return False

    def _hide_secrets(self) -> None:
        tensors = secrets(self._best)
        if not self._shows_with_synthetic(tensors):
            for role in ("data", "weight"):
                apply_all_that_hold([stored for stored in tensors if stored.role == role], self._shows_with_synthetic)

    def _shows_with_synthetic(self, tensors: Sequence[Stored]) -> bool:
        if not tensors:
            return True
        candidate = with_synthetic(self._best, tensors)
        label = "synthetic values" if len(tensors) > 1 else f"synthetic values in {tensors[0].name}"
        return candidate is not None and self._trials.shows(candidate, label)

    def _shrink(self) -> None:
        trials, start = self._trials, self._best
        is_opaque = start.expected is None and any(node.domain for node in start.graph.nodes)
        if is_opaque or sum(1 for _ in start.graph.ops()) > MAX_SHRUNK_OPERATORS:
            reason = "it has operators that cannot be run here" if is_opaque else "it has too many operators"
            self._notes.append(f"Sizes and attributes were left alone, since {reason}.")
            return
        trials.pin_pattern()
        self._findings = simplify(trials, self._best)
        self._findings += shrink(trials, self._best)
        if plain := with_plain_values(self._best):
            trials.shows(plain, "inputs that count up")
        self._hide_secrets()  # a smaller tensor may not need its values any more

    def _anonymize(self) -> None:
        start = self._best
        names, done = neutral_names(start.graph), dict[str, str]()

        def holds(some: Sequence[str]) -> bool:
            more = {name: names[name] for name in some}
            is_shown = self._trials.shows(renamed(start, done | more), "neutral names")
            done.update(more if is_shown else {})
            return is_shown

        if lost := apply_all_that_hold(list(names), holds):
            self._notes.append(f"The fault needs {len(lost)} of the original names, so they were kept.")

    def _without_old_names(self, shown: Shown, names: dict[str, str]) -> Shown:
        """A check may print the user's names of its own accord."""
        kept, answer = neutral_names(shown.candidate.graph), shown.observation.answer
        if answer.kind == "wrong-result":  # npufit's own words, about the renamed model
            return shown
        old = Vocabulary(self._parts.graph).names - kept.keys()
        hidden = {name: names.get(name, "_") for name in old if len(name) > 2}  # shorter ones are words like "a"
        answer = replace(answer, message=with_names_replaced(answer.message, hidden))
        return Shown(shown.candidate, Observation(answer, shown.observation.outputs))
