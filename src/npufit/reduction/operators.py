"""The first steps of a reduction: see the fault in the whole model, then find the operators that it needs."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from npufit.device.cutter import Cutter
from npufit.device.locate import first_wrong_layer
from npufit.device.minimize import needed_operators
from npufit.device.piece import Piece
from npufit.device.session import OutOfCallsError
from npufit.device.windows import WindowSearch
from npufit.errors import InputError
from npufit.graph import Graph, TensorType
from npufit.numerics.reference import Feeds
from npufit.prediction.judge import Judge
from npufit.prediction.prediction import is_judged
from npufit.reduction.checks import CheckCommand, Person
from npufit.reduction.matching import CheckAnswer, ReducedKind
from npufit.reduction.proof import NothingToResumeError
from npufit.reduction.synthetic import with_synthetic
from npufit.reduction.tester import FLAKY_TRIES, FlakyError, Tester
from npufit.rules.target import Target
from npufit.toolchain.interface import OneBuildToolchain

_GROUPS_TRIED_ALONE = 2
_MOST_DOUBTED = 4  # in a larger result, asking about each operator again costs too much
_RULE_KINDS = {"check": ("wrong-result", "crash", "fallback"), "hang": ("crash",)}  # where they are not the fault's


class _NoFaultError(NothingToResumeError, InputError):
    """The whole model does not show the fault."""


class _Flagged(NamedTuple):
    rule: str
    operators: tuple[int, ...]  # several for a rule about a pattern


class OperatorSearch:
    """Tries suspects by themselves, and then searches. It leaves its result in `tester.best`."""

    def __init__(self, cutter: Cutter, tester: Tester, target: Target) -> None:
        self.cutter, self._tester, self._target = cutter, tester, target
        self._precision = tester.matcher.precision
        self._accepted: list[Collection[int]] = [range(len(cutter.operators))]
        self._searched: list[int] = []  # the search's result; empty when the suspects settled it
        self.notes: list[str] = []

    def run(self) -> None:
        tester, cutter = self._tester, self.cutter
        self.notes, self._searched = [], []
        groups = _flagged(cutter, self._target, tester.kind)
        suspects = [*tester.first.operators, *(number for group in groups for number in group.operators)]
        is_unsearched = len(self._accepted[-1]) == len(cutter.operators) > 1
        if not tester.matcher.is_user_check and is_unsearched and self._try_suspects(groups):
            return
        self._searched = needed_operators(cutter, self, suspects, among=self._accepted[-1])

    def doubted(self) -> list[Piece]:
        """The result without each of its operators. One missed fault there makes an operator look needed."""
        needed = self._searched if 1 < len(self._searched) <= _MOST_DOUBTED else []
        return [self.cutter.piece(other for other in needed if other != number) for number in needed]

    def go_back(self) -> bool:
        """Returns to the last set of operators that still shows the fault, if any does, after an answer changed."""
        earlier, self._accepted = self._accepted, self._accepted[:1]
        return any(self.shows(operators) for operators in reversed(earlier))

    def shows(self, operators: Collection[int]) -> bool:
        return self._ask(operators, self.cutter.piece(operators), self._label(operators))

    def shows_as_final(self, operators: Collection[int]) -> bool:
        candidate = with_synthetic(self.cutter.piece(operators))
        return candidate is not None and self._ask(operators, candidate, f"{self._label(operators)}, synthetic values")

    def repeat_last_success(self) -> None:
        if self._tester.tries == 1 and not self._tester.shows_again():
            raise FlakyError

    def is_irregular(self) -> bool:
        return self._tester.is_flaky or self._tester.verdicts["other"] > 0 or self._tester.kind == "wrong-result"

    def wrong_layer(self, wholes: Sequence[Piece]) -> CheckAnswer:
        """The first wrong layer and the sample that shows it. `wholes` are one model with different samples."""
        session, label = self._tester.session, "every layer on its own inputs"

        def find_out() -> CheckAnswer:
            if session.left <= 0:
                raise OutOfCallsError
            found = first_wrong_layer(session, wholes[0].graph, [one.feeds for one in wholes], self._precision, label)
            return self._answer(found[1].site, found[0]) if found else self._answer(())

        question = label if wholes[0].digest == self.cutter.whole().digest else f"{label} {wholes[0].digest}"
        return self._tester.ask(question, label, find_out)

    def _try_suspects(self, groups: list[_Flagged]) -> bool:
        """Whether they settle the matter. If they only narrow it down, the search goes on from there."""
        tester = self._tester
        if tester.kind == "fallback":
            return self._shows_in_any_form(tester.first.operators)
        for group in groups[:_GROUPS_TRIED_ALONE]:
            if self.shows(group.operators):
                if len(group.operators) > 1:
                    self.notes.append(f"The operators were kept together as the pattern of rule {group.rule}.")
                return True
        if tester.kind != "wrong-result":
            return False
        if (layer := self.wrong_layer([self.cutter.whole()]).operators) and self._shows_in_any_form(layer):
            return len(layer) == 1
        fusion = tester.ask("runs of neighbours", "runs of neighbours", self._wrong_window).operators
        return bool(fusion) and self._shows_in_any_form(fusion)

    def _wrong_window(self) -> CheckAnswer:
        session, whole = self._tester.session, self.cutter.whole()
        culprits = WindowSearch(session, whole.graph, whole.feeds, self._precision).wrong_sites()
        if session.left <= 0:  # what was found so far is no answer to save
            raise OutOfCallsError
        return self._answer(culprits[0].nodes if culprits else ())

    def _answer(self, names: Sequence[str], sample: int = 0) -> CheckAnswer:
        operators = tuple(self.cutter.numbers[name] for name in names if name in self.cutter.numbers)
        return CheckAnswer("shows" if operators else "gone", "wrong-result", operators=operators, sample=sample)

    def _shows_in_any_form(self, operators: Collection[int]) -> bool:
        return self.shows_as_final(operators) or self.shows(operators)

    def _ask(self, operators: Collection[int], candidate: Piece, label: str) -> bool:
        if is_shown := self._tester.shows(candidate, label):
            self._accepted.append(list(operators))
        return is_shown

    def _label(self, operators: Collection[int]) -> str:
        if len(operators) > 2:
            return f"{len(operators):,} of {len(self.cutter.operators):,} operators"
        return " and ".join(f"{node.op} {node.name}" for node in map(self.cutter.operators.__getitem__, operators))


def _flagged(cutter: Cutter, target: Target, kind: ReducedKind) -> list[_Flagged]:
    """What the target's rules flag: one occurrence of each rule, then their second ones; observed defects first."""
    if not target.rules:
        return []
    graph = cutter.graph
    judge = Judge(target, graph)
    found: dict[_Flagged, tuple[int, bool]] = {}
    occurrences = Counter[str]()
    for node in cutter.operators:
        for rule in judge(graph.op(node)).findings if is_judged(graph, node) else ():
            if rule.kind not in _RULE_KINDS.get(kind, (kind,)):
                continue
            pattern = judge.by_id[rule.id].pattern
            members = (pattern and pattern.around(graph.op(node))) or [graph.op(node)]
            group = _Flagged(rule.id, tuple(sorted(cutter.numbers[op.name] for op in members)))
            if group not in found:
                occurrences[rule.id] += 1
                found[group] = (occurrences[rule.id], not rule.fails)
    return sorted(found, key=found.__getitem__)


class WholeModelTest:
    """Finds out whether the whole model shows the fault, and on which sample."""

    def __init__(self, graph: Graph, cutter: Cutter, samples: Sequence[Feeds], tester: Tester, target: Target) -> None:
        """`cutter` has `graph` with the first of `samples`, or with made-up inputs if there are none."""
        self._graph, self._cutter, self._tester, self._target = graph, cutter, tester, target
        self._toolchain = tester.session.toolchain
        self._samples = samples if tester.reads_inputs and tester.matcher.kind != "fallback" else samples[:1]
        self.sample = 0

    def run(self) -> OperatorSearch:
        """The search that starts from a model which has shown the fault. Raises InputError when there is none."""
        tester = self._tester
        surveyed = self._first_that_shows(self._survey) if len(self._samples) > 1 else CheckAnswer("gone")
        search = OperatorSearch(self._cutter, tester, self._target)
        if tester.shows(self._cutter.whole(), "the whole model"):
            return search
        if not isinstance(self._toolchain, Person) and tester.tries == 1 and self._shows_on_retry(1):
            return search
        doubt = next((one for one in (tester.latest, surveyed) if one.verdict == "other"), None)
        if (not doubt or doubt.is_undecided) and (masked := self._masked_layer()):
            return masked
        if (file := self._graph.source.imported) and self._shows_on_imported_file():
            raise _NoFaultError(
                f"The fault shows with your {file.title} file, and not with the same model as ONNX, which alone can be "
                "reduced. Use the ONNX model that `npufit fix` writes, or send the vendor your file."
            )
        if doubt or not (surveyed.shows or self._fails_on_file()):
            raise _NoFaultError(self._why_not_seen(doubt))
        if self._shows_on_retry(FLAKY_TRIES - 2):
            return search
        if surveyed.shows:
            raise _NoFaultError(
                f"Sample {self.sample + 1} failed once, and not again by itself. "
                f"If the fault comes and goes, add --repeat {2 * FLAKY_TRIES}."
            )
        raise _NoFaultError(
            "The check fails on your file, but not on the same graph with pinned shapes and without metadata. "
            "So one of those is the fault; `npufit check` may name it."
        )

    def _shows_on_retry(self, tries: int) -> bool:
        whole = self._cutter.whole()
        if is_shown := any(self._tester.shows(whole, "the whole model again", asks_anew=True) for _ in range(tries)):
            self._tester.distrust()
        return is_shown

    def _first_that_shows(self, ask: Callable[[Sequence[Piece]], CheckAnswer]) -> CheckAnswer:
        """Asks about the samples, as many at once as one build takes, and goes over to the first with the fault."""
        found, start = CheckAnswer("gone"), 0
        for batch in self._batches():
            answer = ask(batch)
            if answer.shows:
                if start + answer.sample != self.sample:
                    self.sample = start + answer.sample
                    self._cutter = Cutter(self._graph, self._samples[self.sample])
                    self._tester.matcher.use(self._cutter)
                return answer
            found, start = answer if found.verdict == "gone" else found, start + len(batch)
        return found

    def _batches(self) -> list[list[Piece]]:
        if len(self._samples) < 2:
            return [[self._cutter.whole()]]
        graph, batches = self._cutter.graph, list[list[Piece]]()
        samples = ({name: sample[name] for name in graph.inputs} for sample in self._samples)
        for types, alike in groupby(samples, lambda feeds: {name: TensorType.of_array(feeds[name]) for name in feeds}):
            pinned = graph if types == graph.inputs else graph.copy(inputs=types)
            wholes = [Piece(pinned, feeds) for feeds in alike]
            batches += [wholes] if isinstance(self._toolchain, OneBuildToolchain) else [[whole] for whole in wholes]
        return batches

    def _survey(self, wholes: Sequence[Piece]) -> CheckAnswer:
        label = f"the whole model on {len(wholes)} samples" if len(wholes) > 1 else "the whole model on the next sample"
        for _ in range(self._tester.tries):
            answer = self._tester.ask(f"samples from {wholes[0].digest}", label, partial(self._run_all, wholes, label))
            if answer.shows:
                break
        return answer

    def _run_all(self, wholes: Sequence[Piece], label: str) -> CheckAnswer:
        """Runs the samples in one call. A fallback is passed over: it is the same for all, and one may show worse."""
        tester, found = self._tester, CheckAnswer("gone")
        outcomes = tester.session.run(wholes[0].graph, [whole.feeds for whole in wholes], label)
        for sample, (whole, outcome) in enumerate(zip(wholes, outcomes)):
            answer = replace(tester.matcher.judge(whole, outcome).answer, sample=sample)
            if answer.shows and answer.kind != "fallback":
                return answer
            if answer.verdict == "other" and found.verdict == "gone":
                found = answer
        return found

    def _masked_layer(self) -> OperatorSearch | None:
        """Looks for a wrong layer, which can drown in the noise of a deep model's outputs and be plain by itself."""
        matcher = self._tester.matcher
        if matcher.is_user_check or matcher.kind not in (None, "wrong-result") or self._cutter.run_error:
            return None
        layer = self._first_that_shows(OperatorSearch(self._cutter, self._tester, self._target).wrong_layer).operators
        search = OperatorSearch(self._cutter, self._tester, self._target)  # with the sample that shows it
        return search if layer and search.shows(layer) else None

    def _shows_on_imported_file(self) -> bool:
        if not self._toolchain.takes_own_file(self._graph):
            return False
        whole = self._cutter.whole()
        outcome = self._tester.session.run_one(self._graph, whole.feeds, "your own file")
        return self._tester.matcher.judge(whole, outcome).answer.shows

    def _fails_on_file(self) -> bool:
        """Whether the check fails on the user's own file, where it passed the copy that npufit saved."""
        if not isinstance(self._toolchain, CheckCommand) or not self._graph.source.files or self._graph.source.imported:
            return False
        feeds = self._cutter.whole().feeds
        return self._tester.session.run_one(self._graph, feeds, "your own file").status != "ok"

    def _why_not_seen(self, doubt: CheckAnswer | None) -> str:
        if doubt and doubt.is_undecided:
            return f"The results are shown neither to be at fault nor to be right. {doubt.message}"
        if doubt:
            seen = doubt.message or doubt.ending or doubt.kind
            return f"The model fails, but not in the way asked for: {seen}. Check --match and --fault."
        if isinstance(self._toolchain, Person):
            advice = "Check the inputs and the build."
        elif isinstance(self._toolchain, CheckCommand):
            advice = "The check command exits with 0, and must exit non-zero while the fault is there."
        elif (kind := self._tester.matcher.kind) in (None, "wrong-result"):
            advice = (
                "The toolchain builds it, and its outputs are within the noise of its precision. Try other --inputs."
            )
        else:
            advice = f"The toolchain reports no {kind}. Leave out --fault to take any kind."
        where = f" on any of the {len(self._samples)} samples" * (len(self._samples) > 1)
        return (
            f"The model does not show the fault{where}, so there is nothing to reduce. {advice} "
            "If the fault comes and goes, add --repeat 5."
        )
