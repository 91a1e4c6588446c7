"""`npufit.fix` with a toolchain."""

from dataclasses import dataclass
from pathlib import Path

from npufit.api.request import Request
from npufit.errors import InputError
from npufit.graph import Graph, save
from npufit.graph.checker import checked
from npufit.repair.result import HealResult
from npufit.repair.workflow import HealOptions, heal
from npufit.report.heal import heal_document
from npufit.rules.profiles import existing_profile
from npufit.rules.target import Target
from npufit.search.options import SearchOptions

DEFAULT_MAX_CALLS = 30


class Healed(HealResult):
    document = heal_document


@dataclass(frozen=True)
class Loop:
    output: Path | None
    max_calls: int | None
    learn: Path | None
    reproducers: Path | None
    restart: bool

    def run(self, request: Request, target: Target, allowed: SearchOptions) -> Healed:
        def write(best: Graph) -> None:
            if self.output:
                save(checked(best, request.graph), self.output)

        settings, graph, samples = self._settings(request, target), request.graph, request.samples
        with request.toolchain(target) as toolchain:
            best, result = heal(graph, target, toolchain, settings, allowed, samples, write=write, tell=request.tell)
        return Healed.of(result, request, checked(best, graph), written=self.output)

    def _settings(self, request: Request, target: Target) -> HealOptions:
        """Refuses, before any call is made, a path that would fail or destroy something at the end."""
        output, reproducers, state = self.output, self.reproducers, None
        # A device such as /dev/null has no folder of ours beside it.
        if output and (output.is_file() or not output.exists()):
            reproducers = reproducers or output.with_name(f"{output.stem}.faults")
            state = output.with_name(f".{output.name}.npufit-state")
        if reproducers and not next(one for one in (reproducers, *reproducers.parents) if one.exists()).is_dir():
            raise InputError(f"{reproducers} is a file, or lies under one. Name a folder with --reproducers.")
        request.claim(reproducers=reproducers)
        if self.learn:
            existing_profile(self.learn, request.data_files)
        identity = repr((request.runner, request.tool_option, Path.cwd(), target.name, target.tools, target.precision))
        return HealOptions(self.max_calls or DEFAULT_MAX_CALLS, reproducers, self.learn, state, identity, self.restart)
