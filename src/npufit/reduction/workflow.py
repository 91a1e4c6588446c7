"""The steps of a reduction: see the fault, find its operators, take the user's data out, shrink, write the bundle."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from npufit.device.minimize import apply_all_that_hold
from npufit.device.parts import Parts
from npufit.device.piece import INSIDE, Piece
from npufit.errors import InputError
from npufit.files import output_folder
from npufit.graph import Graph
from npufit.numerics.reference import Feeds
from npufit.numerics.samples import random_inputs
from npufit.reduction import trust
from npufit.reduction.branches import opened
from npufit.reduction.bundle import write_shown
from npufit.reduction.faults import Fault, Observation
from npufit.reduction.folder import check_folder
from npufit.reduction.journal import Journal
from npufit.reduction.messages import Vocabulary, with_names_replaced
from npufit.reduction.naming import neutral_names, renamed
from npufit.reduction.operators import OperatorSearch
from npufit.reduction.result import History, ReduceResult
from npufit.reduction.settings import Dependence, simplify, with_plain_values
from npufit.reduction.sighting import Sighting
from npufit.reduction.sizes import shrink
from npufit.reduction.stored import Stored, secrets
from npufit.reduction.synthetic import FORMS, Form, with_synthetic
from npufit.reduction.trials import FlakyError, OutOfCallsError, Shown, Trials
from npufit.reduction.trust import NothingToResumeError, UselessCheckError
from npufit.rules.target import Target

MAX_SHRUNK_OPERATORS = 40
LEAST_CALLS = 4
_MOST_NAMED = 5
_ATTEMPTS = 3  # each after the first follows an answer that the check took back


@dataclass(frozen=True)
class Options:
    shrink: bool = True
    anonymize: bool = False
    repeat: int = 1  # tries before a candidate counts as free of the fault
    max_calls: int | None = None
    restart: bool = False
    keep_values: bool = False  # write the bundle even if the fault needs some of the user's values
    protected: Collection[Path] = ()  # the user's input files, besides the model

    def __post_init__(self) -> None:
        if self.repeat < 1 or (self.max_calls is not None and self.max_calls < LEAST_CALLS):
            raise InputError(f"repeat must be at least 1, and max_calls at least {LEAST_CALLS}.")


def reduce(
    graph: Graph,
    fault: Fault,
    folder: Path,
    *,
    samples: Sequence[Feeds] = (),
    target: Target | None = None,
    options: Options | None = None,
    tell: Callable[[str], None] = lambda _: None,
) -> ReduceResult:
    """Write into `folder` the smallest model found that has the same fault as `graph`."""
    options, target = options or Options(), target or Target()
    check_folder(folder, [*graph.source.files, *options.protected])
    parts = Parts(graph, samples[0] if samples else random_inputs(graph), synthetic=() if samples else graph.inputs)
    fault.prepare(parts)
    settings = (target.name, target.tools, options.shrink, options.anonymize, options.repeat)
    run = hashlib.sha256(repr((parts.whole().digest, fault.identity, *settings)).encode()).hexdigest()
    names = Vocabulary(graph).names
    with output_folder(folder):
        journal = Journal(folder, run, names, tell, restart=options.restart)
        trials = Trials(fault, journal, tell, options.repeat)
        try:
            sighting = Sighting(graph, parts, samples, trials, target)
            reduction = _Reduction(sighting.run(), sighting.parts, trials, target, options)
            shown = reduction.run()
        except NothingToResumeError:  # unlike a board that dropped out, whose answers stay saved
            journal.discard()
            raise
        if not options.keep_values:
            _refuse_secrets(shown.candidate, is_complete=reduction.history.complete)
        if sighting.sample:
            reduction.history.notes.append(f"The fault first showed on sample {sighting.sample + 1} of {len(samples)}.")
        setup = fault.setup(target)
        if options.anonymize:  # such as a deny list
            setup.options = {key: value for key, value in setup.options.items() if value not in names}
        result = write_shown(folder, shown, reduction.history, setup, target)
        journal.discard()
    return result


def _refuse_secrets(candidate: Piece, *, is_complete: bool) -> None:
    if kept := secrets(candidate):
        places = (stored.name.partition(INSIDE) for stored in kept[:_MOST_NAMED])
        named = ", ".join(f"{candidate.old_names.get(name, name)}.{way}".rstrip(".") for name, _, way in places)
        more = f" and {len(kept) - _MOST_NAMED:,} more" * (len(kept) > _MOST_NAMED)
        hint = "" if is_complete else " Or raise --max-calls."
        raise InputError(
            f"No reproducer was written, since the fault was not seen without your own values in {named}{more}. "
            f"If they may be shared, add --keep-values, which repeats no call.{hint}"
        )


class _Reduction:
    def __init__(self, search: OperatorSearch, parts: Parts, trials: Trials, target: Target, options: Options) -> None:
        self._search, self._parts, self._trials, self._options = search, parts, trials, options
        self._target = target
        # Of the latest attempt:
        self._findings: list[Dependence] = []
        self._notes: list[str] = []
        self.history = History(operators_before=len(parts.operators))
        if parts.run_error:
            self.history.notes.append(
                "ONNX Runtime cannot run the whole model, so cut edges were fed random values and not recorded ones."
            )

    @property
    def _best(self) -> Piece:
        assert self._trials.best
        return self._trials.best.candidate

    def run(self) -> Shown:
        trials, history = self._trials, self.history
        self._find_reproducer()
        assert trials.best
        is_wrong_result = trials.best.observation.answer.kind == "wrong-result"
        # The saved state holds no values, so after a resume the device's outputs are fetched once more.
        has_outputs = not is_wrong_result or trials.best.observation.outputs is not None
        if not has_outputs and not any(trials.shows_again("its outputs again") for _ in range(trials.tries)):
            raise UselessCheckError("The fault is gone since the run was interrupted. Run reduce again.")
        shown = trials.best
        names = {old: new for new, old in shown.candidate.old_names.items()}
        history.depends_on = [finding.in_words(names) for finding in self._findings]
        shown = self._without_old_names(shown, names) if self._options.anonymize else shown
        history.notes += [*self._notes, *self._search.notes]
        history.calls, history.flaky = trials.calls, trials.is_flaky
        history.times_shown, history.times_tried = trials.tally(shown.candidate)
        if trials.other_failures and not is_wrong_result:
            history.notes.append(
                f"{trials.other_failures} of the calls failed in another way, and did not count as this fault. "
                "If they were this fault, say what it prints with --match."
            )
        return shown

    def _find_reproducer(self) -> None:
        """Leaves in `trials.best` a candidate that has passed `trust.prove`."""
        trials = self._trials
        for _ in range(_ATTEMPTS):
            self._findings, self._notes = [], []
            for _ in range(trials.tries * trials.is_flaky):  # spares a long search by a check that fails at random
                trust.refuse_blind_check(trials)
            try:
                self._make_small()
                doubted = self._doubted()
                if self._options.anonymize:
                    self._anonymize()
                self._prove(doubted)
            except FlakyError:
                trials.distrust()
                if not self._search.go_back():
                    break
            else:
                return
        raise UselessCheckError(
            "The check is too flaky: no model fails it reliably. Make it repeat the test by itself."
        )

    def _make_small(self) -> None:
        trials, options = self._trials, self._options
        held_back = 1 + options.anonymize + trust.PROOF_CALLS  # for synthetic values, neutral names and the proof
        trials.call_limit = None if options.max_calls is None else options.max_calls - held_back
        try:
            self._search.run()
            while options.shrink and self._open_branch():
                self._search.run()
            self._hide_secrets()
            if options.shrink:
                if not trials.has_passed:
                    trust.refuse_blind_check(trials)
                self._shrink()
        except OutOfCallsError:
            self.history.complete = False
            self._notes.append("The limit on calls was reached, so a smaller reproducer may exist.")
            trials.call_limit = None
            self._shows_with_synthetic("typical", [secrets(self._best)])
        finally:
            trials.call_limit = None

    def _doubted(self) -> list[Piece]:
        """The healthy candidates for whose sake an operator or the user's values stay."""
        made_up = with_synthetic(self._best, secrets(self._best))
        return [one for one in (made_up, *self._search.doubted()) if one and self._trials.is_known_healthy(one)]

    def _prove(self, doubted: list[Piece]) -> None:
        """What the fault depends on is stated only if that has been tried again."""
        trials, limit = self._trials, self._options.max_calls
        if trials.is_flaky and self._findings:
            self._findings = []
            self._notes.append("What the fault depends on is not stated, since one pass of a flaky check shows little.")
        if limit is not None:
            spare = max(limit - trials.calls - trust.ROUNDS, trust.ROUNDS)
            doubted = doubted[:spare]
            self._findings = self._findings[: (spare - len(doubted)) // trust.REPEATS_OF_CONDITION]
        trust.prove(trials, doubted + [finding.witness for finding in self._findings] * trust.REPEATS_OF_CONDITION)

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
        for form in FORMS:
            tensors = secrets(self._best)
            scales = [stored for stored in tensors if stored.role == "scale"]  # they must fit one another
            groups = [[stored] for stored in tensors if stored.role != "scale"] + [scales] * bool(scales)
            apply_all_that_hold(groups, partial(self._shows_with_synthetic, form))

    def _shows_with_synthetic(self, form: Form, groups: Sequence[Sequence[Stored]]) -> bool:
        tensors = [stored for group in groups for stored in group]
        candidate = with_synthetic(self._best, tensors, form)
        label = f"synthetic values in {tensors[0].label}" if len(tensors) == 1 else "synthetic values"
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
            self._notes.append(f"The fault was not seen without {len(lost)} of the original names, so they were kept.")

    def _without_old_names(self, shown: Shown, names: dict[str, str]) -> Shown:
        """A check may print the user's names of its own accord."""
        kept, answer = neutral_names(shown.candidate.graph), shown.observation.answer
        if answer.kind == "wrong-result":  # npufit's own words, about the renamed model
            return shown
        old = Vocabulary(self._parts.graph).names - kept.keys()
        hidden = {name: names.get(name, "_") for name in old if len(name) > 2}  # shorter ones are words like "a"
        answer = replace(answer, message=with_names_replaced(answer.message, hidden))
        return Shown(shown.candidate, Observation(answer, shown.observation.outputs))
