"""`npufit reduce`: turns a failing model into a small reproducer that holds none of the user's values."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from msgspec import structs

from npufit.api.report import Report
from npufit.api.request import File, Request, command, require_at_least
from npufit.device.cutter import Cutter
from npufit.device.fault import FaultKind
from npufit.device.piece import INSIDE, Piece
from npufit.device.session import Session
from npufit.errors import InputError
from npufit.files import output_folder
from npufit.numerics.samples import random_inputs
from npufit.reduction.bundle import check_folder, describe, setup_of, write_reproducer
from npufit.reduction.checks import CheckCommand, Person, Presence
from npufit.reduction.matching import FaultMatcher
from npufit.reduction.messages import ModelWords
from npufit.reduction.operators import WholeModelTest
from npufit.reduction.proof import NothingToResumeError
from npufit.reduction.reproducer import Reproducer
from npufit.reduction.secrets import secrets
from npufit.reduction.steps import Reduction
from npufit.reduction.tester import STATE_FILE, SavedAnswers, Tester
from npufit.report.reduce import reduce_document
from npufit.rules.target import Target
from npufit.toolchain.interface import Toolchain

_MOST_NAMED = 5


@dataclass(kw_only=True)
class ReduceOptions(Request):
    output: File
    check: str | None = None
    ask: Callable[[Path], Presence] | None = None
    fault: FaultKind | None = None
    match: str | None = None
    shrink: bool = True
    anonymize: bool = False
    keep_values: bool = False  # write the bundle even if the fault needs some of the user's values
    repeat: int = 1  # tries before a candidate counts as free of the fault
    max_calls: int | None = None
    restart: bool = False


class Reduced(Report, Reproducer, dict=True):
    # Its fields stand in the base class, since the bundles of `fix --run` have them too.

    command = "reduce"
    document = reduce_document


@command(ReduceOptions)
def reduce(options: ReduceOptions) -> Reduced:
    """Write a minimal reproducer into the folder `output`.

    The keywords are the options of `npufit reduce`. `ask` stands for --interactive: it gets a folder that holds
    model.onnx, inputs.npz and expected.npz, and answers "shows", "gone" or "other".
    """
    if (options.check is not None) + options.is_run + (options.ask is not None) != 1:
        raise InputError(
            "Say in one way how to see the fault: --check 'CMD {model}', --run, --runner or --interactive."
        )
    if options.fault and not options.is_run:
        raise InputError("--fault goes with --run or --runner. With --check, tell faults apart with --match.")
    if options.fault not in (None, *get_args(FaultKind)):
        raise InputError(f"There is no fault {options.fault!r}. `npufit reduce --help` lists them.")
    require_at_least(1, repeat=options.repeat)
    require_at_least(4, max_calls=options.max_calls)
    options.claim(output=options.output)
    if options.check is not None:
        return reduce_on(CheckCommand(options.check, options.time_limit), options)
    if options.ask:
        options.match = None  # a person prints nothing that could match
        return reduce_on(Person(options.ask), options)
    return reduce_on(None, options)


def reduce_on(toolchain: Toolchain | None, options: ReduceOptions) -> Reduced:
    """Writes the smallest model found that has the same fault on `toolchain`, or else on that of --run or --runner."""
    target, graph, samples = options.resolve(required=False), options.graph, options.samples
    folder, names = Path(options.output), ModelWords(graph).names
    check_folder(folder, options.files)
    cutter = Cutter(graph, samples[0] if samples else random_inputs(graph), synthetic=() if samples else graph.inputs)
    with options.session(target, toolchain=toolchain) as session, output_folder(folder):
        matcher = FaultMatcher(session.toolchain, target, cutter, options.fault, options.match)
        run, same_run = _run_hashes(session, options, target, cutter.whole())
        saved = SavedAnswers(folder / STATE_FILE, run, names, options.tell, restart=options.restart, same_run=same_run)
        tester = Tester(session, matcher, saved, options.repeat)
        whole = WholeModelTest(graph, cutter, samples, tester, target)
        try:
            reduction = Reduction(
                whole.run(),
                tester,
                target,
                shrink=options.shrink,
                anonymize=options.anonymize,
                max_calls=options.max_calls,
            )
            best = reduction.run()
        except NothingToResumeError:  # unlike a board that dropped out, whose answers stay saved
            saved.discard()
            raise
        if not options.keep_values:
            _refuse_secrets(best.piece, is_complete=reduction.is_complete)
        setup = setup_of(session.toolchain, target, options.tool_option or {})
        if options.anonymize:  # such as a deny list
            setup.options = {key: value for key, value in setup.options.items() if value not in names}
        result = Reduced(**structs.asdict(describe(best, setup)))
        result.operators_before, result.calls = len(cutter.operators), session.calls
        result.flaky, (result.times_shown, result.times_tried) = tester.is_flaky, tester.tally(best.piece)
        result.depends_on, result.complete, result.notes = reduction.depends_on, reduction.is_complete, reduction.notes
        if file := graph.source.imported:
            result.notes.append(
                f"Every candidate, and so the reproducer, is ONNX that was cut from your {file.title} file."
            )
        if whole.sample:
            result.notes.append(f"The fault first showed on sample {whole.sample + 1} of {len(samples)}.")
        write_reproducer(folder, result, best, target)
        saved.discard()
    return result.attach(options, written=options.output)


def _run_hashes(session: Session, options: ReduceOptions, target: Target, whole: Piece) -> tuple[str, str]:
    """A hash of all that a resumed run must share with the interrupted one, and the hash that 0.2 gave this run."""
    toolchain, steps = session.toolchain, (options.shrink, options.anonymize, options.repeat)
    if options.ask:
        old_setup = "interactive"
    elif options.check is not None:
        old_setup = repr((options.check, toolchain.time_limit, options.match, Path.cwd()))
    else:
        where = (toolchain.name, options.runner, Path.cwd(), toolchain.time_limit)
        precision = target.precision or toolchain.float_precision
        old_setup = repr((*where, options.fault, options.match, options.tool_option, precision))
    run = (whole.digest, session.identity, options.check, options.fault, options.match, *steps)
    old_run = (whole.digest, old_setup, target.name, target.tools, *steps)
    return hashlib.sha256(repr(run).encode()).hexdigest(), hashlib.sha256(repr(old_run).encode()).hexdigest()


def _refuse_secrets(piece: Piece, *, is_complete: bool) -> None:
    if kept := secrets(piece):
        places = (stored.name.partition(INSIDE) for stored in kept[:_MOST_NAMED])
        named = ", ".join(f"{piece.old_names.get(name, name)}.{way}".rstrip(".") for name, _, way in places)
        more = f" and {len(kept) - _MOST_NAMED:,} more" * (len(kept) > _MOST_NAMED)
        hint = "" if is_complete else " Or raise --max-calls."
        raise InputError(
            f"No reproducer was written, since the fault was not seen without your own values in {named}{more}. "
            f"If they may be shared, add --keep-values, which repeats no call.{hint}"
        )
