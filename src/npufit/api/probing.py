"""`npufit.probe`."""

from pathlib import Path
from typing import Any, Literal, Unpack, overload

from npufit.api.report import Report, refuse_other_page
from npufit.api.request import (
    File,
    Names,
    Options,
    Request,
    entry_point,
    optional_path,
    paths,
    require_at_least,
    separated,
    silent,
)
from npufit.errors import InputError
from npufit.graph import ModelSource
from npufit.probing import workflow
from npufit.probing.folder import export_suite, import_suite
from npufit.probing.measuring import Progress
from npufit.probing.result import ExportResult, ProbeResult
from npufit.probing.suite import Selection
from npufit.probing.workflow import DEFAULT_PACK_SIZE
from npufit.report.probe import print_export, print_probe
from npufit.rules.profiles import existing_profile


class Probed(Report, ProbeResult, dict=True):
    command = "probe"

    def show(self, *, verbose: bool = False) -> None:
        print_probe(self, verbose=verbose)


class Exported(Report, ExportResult, dict=True):
    command = "probe"

    def show(self, *, verbose: bool = False) -> None:
        print_export(self)


class ProbeOptions(Options, total=False):
    output: File | None
    import_from: File | None
    op: Names
    form: Names
    quick: bool
    pack: int
    seed: int
    on: Literal["board", "emulator"] | None
    label: str
    restart: bool
    html: File | None
    progress: Progress


@overload
def probe(
    model: ModelSource | None = None, target: str | None = None, *, export: None = None, **options: Unpack[ProbeOptions]
) -> Probed: ...
@overload
def probe(
    model: ModelSource | None = None, target: str | None = None, *, export: File, **options: Unpack[ProbeOptions]
) -> Exported: ...
@entry_point
def probe(
    model: ModelSource | None = None,
    target: str | None = None,
    *,
    export: File | None = None,
    output: File | None = None,
    import_from: File | None = None,
    op: Names = (),
    form: Names = (),
    quick: bool = False,
    pack: int = DEFAULT_PACK_SIZE,
    seed: int = 0,
    on: Literal["board", "emulator"] | None = None,
    label: str = "",
    restart: bool = False,
    html: File | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Probed | Exported:
    """Measure what a toolchain really does. The keywords are the options of `npufit probe`."""
    request, profile = Request(model, target, **options), optional_path(output)
    if request.is_run + (export is not None) + (import_from is not None) != 1:
        raise InputError(
            "Say in one way how to run the cases: --run, --runner 'CMD ...', --export DIR or --import DIR."
        )
    if model is None and (request.shape or request.inputs):
        raise InputError("--shape and --inputs describe a model. Give MODEL, or leave them out.")
    if model is not None and (form or quick):
        raise InputError("--form and --quick choose from the built-in suite, which MODEL replaces. Leave them out.")
    if import_from and (model is not None or op or form or quick):
        raise InputError("--import takes its cases from the folder. Choose them when you export it.")
    if export and (output or html):
        raise InputError("--export measures nothing yet. Give -o and --html later, with --import.")
    if on and request.run and request.runner is None:
        raise InputError("--on goes with --runner or --import. A built-in toolchain knows where it runs.")
    if on not in (None, "board", "emulator"):
        raise InputError(f"--on is {on!r}. Choose board or emulator.")
    require_at_least(0, seed=seed)
    require_at_least(1, pack=pack)
    chosen = request.resolve(required=False)
    request.claim(output=output, export=export)
    request.check_outputs(html=html)
    refuse_other_page(html)
    request.other_paths += paths(import_from or ())
    if profile:
        existing_profile(profile, request.data_files)
    settings = workflow.Options(
        selection=Selection(separated(op), separated(form), quick, seed),
        model=None if model is None else request.graph,
        samples=request.samples,
        pack_size=pack,
        platform=on,
        label=label,
        command=repr((request.runner, request.tool_option)),
        adapts_time_limit=request.timeout is None,
        restart=restart,
    )
    if export is not None:
        return Exported.of(export_suite(Path(export), chosen, settings, progress), request)
    if import_from is not None:
        result = import_suite(Path(import_from), chosen, profile, settings, progress)
    else:
        with request.toolchain(chosen) as toolchain:
            result = workflow.probe(toolchain, chosen, profile, settings, progress=progress, tell=request.tell)
    return Probed.of(result, request).with_page(html)
