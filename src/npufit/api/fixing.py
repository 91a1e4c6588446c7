"""`npufit.fix`."""

from pathlib import Path
from typing import Unpack

from npufit.api.checking import node_names
from npufit.api.report import WithModel, refuse_other_page
from npufit.api.request import (
    File,
    Names,
    Options,
    Request,
    entry_point,
    listed,
    optional_path,
    require_at_least,
    separated,
)
from npufit.graph import ModelSource, save
from npufit.graph.checker import checked
from npufit.prediction.policy import Policy
from npufit.report.fix import print_fix
from npufit.search import workflow
from npufit.search.options import FixOptions
from npufit.search.result import FixResult


class Fixed(WithModel, FixResult, dict=True):
    command = "fix"

    def show(self, *, verbose: bool = False) -> None:
        print_fix(self, self._written, verbose=verbose)


@entry_point
def fix(
    model: ModelSource,
    target: str | None = None,
    *,
    output: File | None = None,
    use: Names = (),
    forbid: Names = (),
    keep: Names = (),
    max_added_compute: float | None = None,
    approximate: bool = False,
    suspicions: bool = False,
    max_calls: int | None = None,
    learn: File | None = None,
    reproducers: File | None = None,
    restart: bool = False,
    fail_on: Names = (),
    accept: Names = (),
    html: File | None = None,
    **options: Unpack[Options],
) -> Fixed:
    """An equivalent model that fits the target, as the result's `model`. It is written only if `output` is given.

    The keywords are the options of `npufit fix`. With `run` or `runner` the result is `Healed`.
    """
    request, policy = Request(model, target, **options), Policy(separated(fail_on), listed(accept))
    request.refuse_without_toolchain(max_calls=max_calls, learn=learn, reproducers=reproducers, restart=restart)
    require_at_least(0, max_added_compute=max_added_compute)
    require_at_least(1, max_calls=max_calls)
    chosen, graph = request.resolve(required=not request.is_run), request.graph
    request.check_outputs(output=output, html=html)
    request.claim(learn=learn, reproducers=reproducers)
    refuse_other_page(html)
    allowed = FixOptions(listed(use), listed(forbid), listed(keep), max_added_compute, approximate, suspicions)
    result: Fixed
    if request.is_run:
        from npufit.api.healing import Loop

        loop = Loop(optional_path(output), max_calls, optional_path(learn), optional_path(reproducers), restart)
        result = loop.run(request, chosen, allowed)
    else:
        policy.require_rules(chosen)
        fixed, account = workflow.fix(graph, chosen, allowed, request.samples)
        fixed = checked(fixed, graph)
        policy.require_nodes([*node_names(graph), *node_names(fixed)])
        if output is not None:
            save(fixed, Path(output))
        result = Fixed.of(account, request, fixed, written=output)
    policy.apply([result.before, result.after])
    return result.with_page(html)
