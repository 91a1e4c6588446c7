"""What fails a run in CI. It changes the exit status only, never a placement or the answers `whole` and `right`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import get_args

from msgspec.structs import replace

from npufit.errors import InputError, did_you_mean
from npufit.prediction.result import Finding, HasFindings
from npufit.rules import catalog
from npufit.rules.schema import Kind
from npufit.rules.target import Target

CAUSES = (*get_args(Kind), "suspected", "unknown", "none")


@dataclass(frozen=True)
class Policy:
    fail_on: Sequence[str] = ()  # empty for the default
    accept: Sequence[str] = ()  # "RULE" anywhere, or "RULE@NODE"

    def __post_init__(self) -> None:
        for cause in self.fail_on:
            if cause not in CAUSES:
                raise InputError(f"--fail-on knows no {cause!r}. Choose among {', '.join(CAUSES)}.")
        if "none" in self.fail_on and len(set(self.fail_on)) > 1:
            raise InputError("--fail-on none contradicts the other causes. Give it alone.")
        for entry in self.accept:
            if not entry or entry.startswith("@") or entry.endswith("@"):
                raise InputError(f"--accept {entry!r} lacks a rule or a node. Write it like RULE@NODE, or RULE.")

    def require_rules(self, target: Target) -> None:
        """Another chip's rule passes, so that one list can serve several."""
        if not self.accept:
            return
        known = {rule.id for profile in target.profiles for rule in profile.rule}
        known.update(rule.id for _, rule in catalog.all_rules())
        for rule, _, _ in (entry.partition("@") for entry in self.accept):
            if rule not in known:
                hint = did_you_mean(rule, known)
                raise InputError(f"--accept names no rule: {rule!r}. {hint}`npufit check` prints ids.")

    def require_nodes(self, names: Collection[str]) -> None:
        for _, _, pattern in (entry.partition("@") for entry in self.accept):
            if pattern and not any(_matches(name, pattern) for name in names):
                hint = did_you_mean(pattern, names)
                raise InputError(f"--accept names no node: {pattern!r}. {hint}`npufit check --verbose` lists them.")

    def apply(self, results: Sequence[HasFindings]) -> list[str]:
        """Marks the accepted findings, and returns a note on each unused entry. The last result gets those too."""
        used: set[str] = set()
        for result in results:
            if self.fail_on:
                result.fail_on = list(self.fail_on)
            if self.accept:
                self._mark(result, used)
        unused = (entry for entry in self.accept if entry not in used)
        notes = [f"--accept {entry} matches no finding. Check its spelling, or drop it." for entry in unused]
        results[-1].notes += notes
        return notes

    def _mark(self, result: HasFindings, used: set[str]) -> None:
        def marked(finding: Finding, names: Sequence[str]) -> Finding:
            entries = [entry for entry in self.accept if _covers(entry, finding, names)]
            used.update(entries)
            return replace(finding, accepted=True) if entries else finding

        result.findings = [marked(finding, ()) for finding in result.findings]
        operators = [node for node in result.nodes if not node.wrapper]
        for node in operators:
            node.findings = [marked(finding, node.names) for finding in node.findings]
        # A Q or DQ node only repeats its operator's finding.
        on_operators = [finding for node in operators for finding in node.findings]
        accepted = {one.rule for one in on_operators} - {one.rule for one in on_operators if one.accepted is not True}
        for node in (node for node in result.nodes if node.wrapper):
            node.findings = [
                replace(one, accepted=True) if one.rule in accepted else marked(one, node.names)
                for one in node.findings
            ]


def _covers(entry: str, finding: Finding, names: Sequence[str]) -> bool:
    rule, _, pattern = entry.partition("@")
    return rule == finding.rule and (not pattern or any(_matches(name, pattern) for name in names))


def _matches(name: str, pattern: str) -> bool:
    """Only * is special, since exporters put brackets and question marks in names."""
    return name == pattern or ("*" in pattern and fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]")))
