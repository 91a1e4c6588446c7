"""The steps of one probe on a toolchain, and what is known at any moment between them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from npufit.device.session import Session
from npufit.probing.case import Case
from npufit.probing.measuring import Measurer, ProbeState
from npufit.probing.model_cases import on_worst_samples
from npufit.probing.pace import Pace
from npufit.probing.priority import stages
from npufit.probing.profile import Measurements
from npufit.probing.result import CaseVerdict
from npufit.probing.rounds import Rounds
from npufit.probing.suite import Suite, controls
from npufit.probing.verdicts import allow_for_loud_noise, settle_precision
from npufit.rules.target import Target
from npufit.toolchain.journal import StateFile


class ProbeRun:
    def __init__(
        self,
        session: Session,
        state: StateFile[ProbeState],
        target: Target,
        cases: Sequence[Case],
        suite: Suite | None,
        pace: Pace,
        pack_size: int,
        update: Callable[[Measurements], object],
    ) -> None:
        """`update` is given what is known so far, now and then."""
        self._session, self._state, self._target, self._cases = session, state.state, target, cases
        self._pace, self._update = pace, update
        self._measurer = Measurer(session, state, target, pack_size, pace.progress, self._on_saved)
        self._rounds = Rounds(suite, self._measurer, cases) if suite else None

    def finish(self, *, is_quick: bool, is_thorough: bool) -> Measurements:
        measurer, cases, measured = self._measurer, self._cases, self._measurer.measured
        self._session.controls += controls(self._target.scheme)
        self._note_pace()
        refuses_float = measurer.start()
        ordered = stages(cases, is_quantized_first=refuses_float or self._target.precision in ("int8", "int16"))
        measurer.measure_in_stages(ordered, "Probing", self._confirm_early)
        measurer.wait_out_hangs(cases)
        measurer.settle_precision(cases)
        cases = on_worst_samples(cases, measured)
        allow_for_loud_noise(cases, measured)
        if self._rounds:
            measurer.confirm_placement(cases)  # or the rounds would chase a limit on partitions
            self._rounds.run(is_quick=is_quick)
            cases = self._rounds.cases
        measurer.confirm_all(cases)
        return replace(self._measurements(cases, measured), is_thorough=is_thorough)

    def so_far(self) -> Measurements:
        """Only what a good call has followed, since the failures after that may be of a toolchain that has died."""
        cases, measured = self._settled()
        unreached = [case for case in self._cases if case.name not in measured]
        return replace(self._measurements(on_worst_samples(cases, measured), measured), unreached=unreached)

    def _settled(self) -> tuple[list[Case], dict[str, CaseVerdict]]:
        """The saved verdicts, judged by the precision and the noise that they show so far."""
        measured = dict(self._measurer.saved)
        cases = [case for case in (self._measurer.met or self._cases) if case.name in measured]
        if not self._target.usual_precision:
            settle_precision(cases, measured)
        allow_for_loud_noise(cases, measured)
        return cases, measured

    def _confirm_early(self) -> None:
        cases, measured = self._settled()
        self._measurer.confirm_wrong_results([case for case in cases if measured[case.name].status == "wrong"])

    def _measurements(self, cases: Sequence[Case], measured: dict[str, CaseVerdict]) -> Measurements:
        toolchain, tested = self._session.toolchain, self._rounds.tested if self._rounds else ()
        version = toolchain.version or self._state.version
        name = "a runner" if toolchain.name == "runner" else f"{toolchain.name} {version}".strip()
        return Measurements(cases, measured, False, tested, (), name, toolchain.platform, self._state.run)

    def _on_saved(self) -> None:
        self._note_pace()
        self._pace.update_if_due(lambda: self._update(self.so_far()))

    def _note_pace(self) -> None:
        measured = self._measurer.measured
        done = [case for case in self._cases if case.name in measured]
        faulty = {case.subject for case in done if len(case.ops) == 1 and measured[case.name].kind}
        self._pace.note(len(self._cases) - len(done), len(faulty))
