"""`npufit.reduce`."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack, get_args

from npufit.api.report import Report
from npufit.api.request import File, Options, Request, entry_point, require_at_least
from npufit.errors import InputError
from npufit.graph import ModelSource
from npufit.reduction import workflow
from npufit.reduction.device import DeviceFault
from npufit.reduction.faults import CheckCommand, Fault, Person
from npufit.reduction.journal import FaultKind, Verdict
from npufit.reduction.result import ReduceResult
from npufit.report.reduce import reduce_document


class Reduced(Report, ReduceResult, dict=True):
    command = "reduce"
    document = reduce_document


@entry_point
def reduce(
    model: ModelSource,
    target: str | None = None,
    *,
    output: File,
    check: str | None = None,
    ask: Callable[[Path], Verdict] | None = None,
    fault: FaultKind | None = None,
    match: str | None = None,
    shrink: bool = True,
    anonymize: bool = False,
    keep_values: bool = False,
    repeat: int = 1,
    max_calls: int | None = None,
    restart: bool = False,
    **options: Unpack[Options],
) -> Reduced:
    """Write a minimal reproducer into the folder `output`.

    The keywords are the options of `npufit reduce`. `ask` stands for --interactive: it gets a folder that holds
    model.onnx, inputs.npz and expected.npz, and answers "shows", "gone" or "other".
    """
    request = Request(model, target, **options)
    if (check is not None) + request.is_run + (ask is not None) != 1:
        raise InputError(
            "Say in one way how to see the fault: --check 'CMD {model}', --run, --runner or --interactive."
        )
    if fault and not request.is_run:
        raise InputError("--fault goes with --run or --runner. With --check, tell faults apart with --match.")
    if fault not in (None, *get_args(FaultKind)):
        raise InputError(f"There is no fault {fault!r}. `npufit reduce --help` lists them.")
    require_at_least(1, repeat=repeat)
    require_at_least(4, max_calls=max_calls)
    request.claim(output=output)
    chosen, graph, samples = request.resolve(required=False), request.graph, request.samples
    settings = workflow.Options(shrink, anonymize, repeat, max_calls, restart, keep_values, request.files)
    with ExitStack() as stack:
        witness: Fault
        if check is not None:
            witness = CheckCommand(check, request.time_limit, match)
        elif ask:
            witness = Person(ask)
        else:
            toolchain = stack.enter_context(request.toolchain(chosen))
            witness = DeviceFault(toolchain, chosen, fault, match, request.tool_option, request.runner)
        result = workflow.reduce(
            graph, witness, Path(output), samples=samples, target=chosen, options=settings, tell=request.tell
        )
    return Reduced.of(result, request, written=output)
