"""What the user lets `fix` do."""

from collections.abc import Sequence
from dataclasses import dataclass

from npufit.errors import InputError, did_you_mean
from npufit.graph import Graph
from npufit.rewrites.registry import Grade, Rewrite, all_rewrites


@dataclass(frozen=True)
class SearchOptions:
    use: Sequence[str] = ()  # "ID" prefers a rewrite wherever one is needed; "ID@NODE" applies it to that node
    forbid: Sequence[str] = ()
    keep: Sequence[str] = ()  # nodes that stay as they are
    max_added_compute: float | None = None  # in percent of the model's
    approximate: bool = False
    suspicions: bool = False  # also rewrite around defects that are only inferred
    whole: bool = False  # also take cures that are slower than their fallbacks
    is_measured_later: bool = False  # `quantize` follows and measures the loss; a float model counts as quantised
    only_predicts: bool = False  # nothing is run or verified: the result tells placement and time, and is never written

    @property
    def preferred(self) -> list[str]:
        return [entry for entry in self.use if "@" not in entry]

    @property
    def named(self) -> list[str]:
        return [entry.partition("@")[0] for entry in self.use]

    @property
    def forced(self) -> dict[str, str]:
        """Node name to rewrite."""
        return {node: name for name, _, node in (entry.partition("@") for entry in self.use) if node}

    def ruling_out(self, rewrite: Rewrite) -> str | None:
        """Why the options do not allow a rewrite, in words."""
        if rewrite.id in self.forbid:
            return "--forbid rules it out"
        if rewrite.grade is Grade.APPROXIMATE and not self.approximate and rewrite.id not in self.preferred:
            return "it is approximate; --approximate allows it"
        return None

    def validate(self, graph: Graph) -> None:
        used = self.named
        for name in (*used, *self.forbid):
            if name not in all_rewrites():
                raise InputError(
                    f"There is no rewrite {name!r}. {did_you_mean(name, all_rewrites())}docs/rewrites.md lists them."
                )
        graph.require_nodes((*self.keep, *self.forced))
        if both := {*used} & {*self.forbid} or {*self.keep} & {*self.forced}:
            raise InputError(f"{min(both)!r} is both asked for with --use and ruled out. Drop one of the two.")
