"""The steps from a model that shows the fault to a proved reproducer: operators, values, sizes, names and the proof."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from npufit.device.cutter import Cutter
from npufit.device.minimize import apply_all_that_hold
from npufit.device.piece import Piece
from npufit.device.session import OutOfCallsError
from npufit.reduction import proof
from npufit.reduction.matching import TriedPiece
from npufit.reduction.messages import ModelWords, with_names_replaced
from npufit.reduction.naming import neutral_names, renamed
from npufit.reduction.operators import OperatorSearch
from npufit.reduction.secrets import StoredValues, secrets
from npufit.reduction.shrinking import Dependence, shrink_sizes, simplify_attributes, with_branches, with_plain_values
from npufit.reduction.synthetic import STYLES, ValueStyle, with_synthetic
from npufit.reduction.tester import FlakyError, OnlySlowError, Tester
from npufit.rules.target import Target

MAX_SHRUNK_OPERATORS = 40
_ATTEMPTS = 3  # each after the first follows an answer that the check took back


class Reduction:
    def __init__(
        self,
        search: OperatorSearch,
        tester: Tester,
        target: Target,
        *,
        shrink: bool,
        anonymize: bool,
        max_calls: int | None,
    ) -> None:
        self._search, self._whole, self._tester, self._target = search, search.cutter, tester, target
        self._shrinks, self._anonymizes, self._max_calls = shrink, anonymize, max_calls
        self._findings: list[Dependence] = []
        self.is_complete = True  # False when the limit on calls ended the work early
        self.depends_on: list[str] = []
        self.notes: list[str] = []

    @property
    def _best(self) -> Piece:
        return self._tester.best.piece

    def run(self) -> TriedPiece:
        """The reproducer, with the answer that it last got."""
        tester = self._tester
        self._find_reproducer()
        # The saved state holds no values, so after a resume the device's outputs are fetched once more.
        lacks_outputs = tester.kind == "wrong-result" and tester.best.outputs is None
        if lacks_outputs and not any(tester.shows_again("its outputs again") for _ in range(tester.tries)):
            raise proof.UselessCheckError("The fault is gone since the run was interrupted. Run reduce again.")
        new_names = {old: new for new, old in self._best.old_names.items()}
        self.depends_on = [finding.in_words(new_names) for finding in self._findings]
        self.notes += self._search.notes
        if self._whole.run_error:
            self.notes.insert(
                0, "ONNX Runtime cannot run the whole model, so cut edges were fed random values and not recorded ones."
            )
        if tester.kind == "wrong-result":  # told in npufit's own words, about the renamed model
            return tester.best
        if others := tester.verdicts["other"]:
            self.notes.append(
                f"{others} of the calls failed in another way, and did not count as this fault. "
                "If they were this fault, say what it prints with --match."
            )
        return self._without_old_names(tester.best, new_names) if self._anonymizes else tester.best

    def _find_reproducer(self) -> None:
        """Leaves in `tester.best` a candidate that has passed the proof."""
        tester = self._tester
        for _ in range(_ATTEMPTS):
            self._findings, self.notes = [], []
            for _ in range(tester.tries * tester.is_flaky):  # spares a long search by a check that fails at random
                proof.refuse_blind_check(tester)
            try:
                self._make_small()
                doubted = self._doubted()
                if self._anonymizes:
                    self._anonymize()
                self._prove(doubted)
                return
            except OnlySlowError:
                tester.session.tell("That model was slow and did not hang. From now on each call gets the full time.")
            except FlakyError:
                tester.distrust()
            if not self._search.go_back():
                break
        raise proof.UselessCheckError(
            "The check is too flaky: no model fails it reliably. Make it repeat the test by itself."
        )

    def _make_small(self) -> None:
        tester, session = self._tester, self._tester.session
        held_back = 1 + self._anonymizes + proof.PROOF_CALLS  # for synthetic values, neutral names and the proof
        session.limit = None if self._max_calls is None else self._max_calls - held_back
        try:
            self._search.run()
            while self._shrinks and self._open_branch():
                self._search.run()
            self._replace_secrets()
            if self._shrinks:
                if not tester.verdicts["gone"] and not tester.verdicts["other"]:
                    proof.refuse_blind_check(tester)
                self._shrink()
        except OutOfCallsError:
            self.is_complete, session.limit = False, None
            self.notes.append("The limit on calls was reached, so a smaller reproducer may exist.")
            self._shows_with_synthetic("typical", [secrets(self._best)])
        finally:
            session.limit = None

    def _doubted(self) -> list[Piece]:
        """The healthy candidates for whose sake an operator or the user's values stay."""
        candidates = (with_synthetic(self._best), *self._search.doubted())
        return [one for one in candidates if one and self._tester.is_known_healthy(one)]

    def _prove(self, doubted: list[Piece]) -> None:
        """Proves the best candidate. What the fault depends on is stated only if that is tried again too."""
        tester = self._tester
        if tester.is_flaky and self._findings:
            self._findings = []
            self.notes.append("What the fault depends on is not stated, since one pass of a flaky check shows little.")
        if self._max_calls is not None:
            spare = max(self._max_calls - tester.session.calls - proof.ROUNDS, proof.ROUNDS)
            doubted = doubted[:spare]
            self._findings = self._findings[: (spare - len(doubted)) // proof.REPEATS_OF_CONDITION]
        proof.prove(tester, doubted + [finding.witness for finding in self._findings] * proof.REPEATS_OF_CONDITION)

    def _open_branch(self) -> bool:
        """Whether an If could be replaced by a branch, whose operators are then searched."""
        tester = self._tester
        if tester.kind == "fallback":  # that fault is the If's own placement
            return False
        for label, candidate in with_branches(self._best):
            if tester.shows(candidate, label):
                cutter = Cutter(candidate.graph, candidate.feeds, synthetic=candidate.synthetic)
                tester.matcher.use(cutter)
                self._search = OperatorSearch(cutter, tester, self._target)
                return True
        return False

    def _replace_secrets(self) -> None:
        for style in STYLES:
            tensors = secrets(self._best)
            scales = [stored for stored in tensors if stored.role == "scale"]  # they must fit one another
            groups = [[stored] for stored in tensors if stored.role != "scale"] + [scales] * bool(scales)
            apply_all_that_hold(groups, partial(self._shows_with_synthetic, style))

    def _shows_with_synthetic(self, style: ValueStyle, groups: Sequence[Sequence[StoredValues]]) -> bool:
        tensors = [stored for group in groups for stored in group]
        candidate = with_synthetic(self._best, tensors, style)
        label = f"synthetic values in {tensors[0].label}" if len(tensors) == 1 else "synthetic values"
        return candidate is not None and self._tester.shows(candidate, label)

    def _shrink(self) -> None:
        tester, start = self._tester, self._best
        is_opaque = start.expected is None and any(node.domain for node in start.graph.nodes)
        if is_opaque or sum(1 for _ in start.graph.ops()) > MAX_SHRUNK_OPERATORS:
            reason = "it has operators that cannot be run here" if is_opaque else "it has too many operators"
            self.notes.append(f"Sizes and attributes were left alone, since {reason}.")
            return
        tester.pin_pattern()
        self._findings = simplify_attributes(tester, self._best)
        self._findings += shrink_sizes(tester, self._best)
        if plain := with_plain_values(self._best):
            tester.shows(plain, "inputs that count up")
        self._replace_secrets()  # a smaller tensor may not need its values any more

    def _anonymize(self) -> None:
        start = self._best
        names, done = neutral_names(start.graph), dict[str, str]()

        def holds(some: Sequence[str]) -> bool:
            more = {name: names[name] for name in some}
            is_shown = self._tester.shows(renamed(start, done | more), "neutral names")
            done.update(more if is_shown else {})
            return is_shown

        if lost := apply_all_that_hold(list(names), holds):
            self.notes.append(f"The fault was not seen without {len(lost)} of the original names, so they were kept.")

    def _without_old_names(self, tried: TriedPiece, new_names: dict[str, str]) -> TriedPiece:
        """Takes the user's names out of the message, since a check may print them of its own accord."""
        old = ModelWords(self._whole.graph).names - neutral_names(tried.piece.graph).keys()
        hidden = {name: new_names.get(name, "_") for name in old if len(name) > 2}  # shorter ones are words like "a"
        return TriedPiece(tried.piece, replace(tried.answer, message=with_names_replaced(tried.answer.message, hidden)))
