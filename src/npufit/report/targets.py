"""The results of `targets` and `explain` as text."""

from npufit.report.terminal import say, table
from npufit.rules.listing import Explanation, TargetEntry, TargetList

_EVIDENCE = {
    "measured": "measured with a real toolchain",
    "reported": "reported by a user, or seen in a vendor's compiler report",
    "documented": "stated in the vendor's documentation or source",
    "inferred": "inferred, so it is shown but never fails a check",
}


def print_targets(result: TargetList) -> None:
    rows = [
        (entry.name, entry.title, " to ".join(dict.fromkeys((entry.sdks[0], entry.sdks[-1]))), ", ".join(entry.aliases))
        for entry in result.targets
    ]
    table(("target", "chip", "SDK", "also accepted"), rows, indent=0)
    say()
    say("Without --sdk the newest release applies. `npufit targets NAME` lists builds and firmware.", "faint")


def print_target(entry: TargetEntry) -> None:
    say(f"{entry.name}: {entry.title}, built with {entry.toolchain}", "strong")
    _field("also:", ", ".join(entry.aliases))
    _field("units:", ", ".join(f"{number} {unit}" for unit, number in entry.units.items()))
    for release in entry.releases:
        say()
        say(f"SDK {release.version}" + (" (the default)" if release is entry.releases[-1] else ""), "strong")
        _field("builds:", ", ".join(release.tools))
        _field("firmware:", ", ".join(release.firmware))
        _field("note:", release.note)
    if entry.caveat:
        say()
        say(entry.caveat, "faint", label="Note: ")


def print_explanation(explanation: Explanation) -> None:
    say(f"{explanation.rule}  ({explanation.outcome})", "bad" if explanation.fails else "strong")
    _field("about:", explanation.subject)
    for index, step in enumerate(explanation.pattern):
        _field("" if index else "pattern:", step)
    _field("why:", explanation.message)
    _field("limit:", explanation.limit)
    _field("holds:", f"{explanation.origin}: {explanation.holds_for}")
    _field("units:", ", ".join(f"{number} {unit}" for unit, number in explanation.definition.units.items()))
    _field("passes:", ", ".join(f"{name} = {value}" for name, value in explanation.definition.parameters.items()))
    _field("silences:", ", ".join(explanation.definition.overrides))
    _field("evidence:", _EVIDENCE[explanation.evidence] + (f" ({explanation.seen_on})" if explanation.seen_on else ""))
    _field("source:", explanation.source)
    if explanation.rewrites:
        _field("way out:", f"npufit fix can try {', '.join(explanation.rewrites)}.")
    _field("way out:", explanation.advice)
    if "{" in explanation.message + explanation.advice:
        say()
        say("A check fills in each {feature} with the node's own value; docs/features.md defines them.", "faint")


def _field(label: str, text: str) -> None:
    if text:
        say(text, indent=2, label=f"{label:<10}")
