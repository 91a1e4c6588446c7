"""Rule conditions in words, so that a limit is stated once and reads the same everywhere."""

from npufit.rules.schema import Conditions, Limit, Rule, Scalar, Test, VersionRange

_PLACEMENTS = {
    "npu": "runs on the NPU",
    "gpu": "runs on the GPU",
    "hybrid": "runs on the NPU with the CPU's help",
    "cpu": "runs on the CPU",
    "folded": "is folded away",
    "unknown": "placement unknown",
}


def show_value(value: object) -> str:
    if isinstance(value, tuple):
        # Sizes read best as 3x3. Axes, pads, orders and names do not.
        is_sizes = all(isinstance(item, int | float) and item > 0 for item in value)
        return ("x" if is_sizes else ",").join(map(show_value, value)) or "none"
    if isinstance(value, list):
        return ", ".join(dict.fromkeys(map(show_value, value))) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e15 else f"{value:g}"
    return "none" if value in (None, "") else str(value)


def show_test(test: Test) -> str:
    if not isinstance(test, Limit):
        return _one_of(test)
    parts = [
        test.min is not None and f"at least {show_value(test.min)}",
        test.max is not None and f"at most {show_value(test.max)}",
        test.multiple_of is not None and f"a multiple of {test.multiple_of}",
        test.excluded is not None and f"not {_one_of(test.excluded)}",
        test.present is not None and ("present" if test.present else "absent"),
    ]
    return " and ".join(part for part in parts if part)


def show_conditions(conditions: Conditions) -> str:
    return ", ".join(f"{feature}: {show_test(test)}" for feature, test in conditions.items())


def show_limit(rule: Rule) -> str:
    """What a rule objects to, and what it lets pass."""
    parts = [f"applies when {show_conditions(rule.when)}"] if rule.when else []
    if rule.otherwise:
        parts.append("applies only where no other rule places the operator")
    if rule.unless:
        parts.append("allowed: " + "; or ".join(map(show_conditions, rule.unless)))
    return "; ".join(parts)


def show_span(span: VersionRange | None) -> str:
    if span is None:
        return "all"
    if span.since and span.until:
        return span.since if span.since == span.until else f"{span.since} to {span.until}"
    words = (("from", span.since), ("up to", span.until), ("before", span.before))
    return ", ".join(f"{word} {version}" for word, version in words if version)


def is_chain(subject: str) -> bool:
    """Whether a subject, as `show_subject` and `probe` write it, has several operators."""
    return " > " in subject


def show_subject(rule: Rule) -> str:
    if rule.pattern:
        return " > ".join("|".join(step.ops) for step in rule.pattern)
    general = {"op": "any operator", "constant": "computed constants", "model": "the model", "partition": "partitions"}
    return ", ".join(rule.ops) or general.get(rule.scope, general["model"])


def show_pattern(rule: Rule) -> list[str]:
    """One line for each step of a pattern."""
    return [
        f"{step.name} = {'|'.join(step.ops)}({', '.join(step.inputs)})"
        + (f" where {show_conditions(step.when)}" if step.when else "")
        for step in rule.pattern
    ]


def show_outcome(rule: Rule) -> str:
    if rule.kind and rule.evidence == "inferred":
        return f"suspected {rule.kind}"
    placement = rule.placement and _PLACEMENTS[rule.placement]
    return "; ".join(filter(None, [rule.kind, placement])) or "no finding"


def show_reach(rule: Rule) -> str:
    """The chips, releases, firmware and precisions that a rule holds for."""
    parts = [
        ", ".join(rule.devices),
        rule.formats and f"{' or '.join(rule.formats)} files",
        rule.sdk and f"SDK {show_span(rule.sdk)}",
        rule.established and f"inferred except for SDK {' and '.join(map(show_span, rule.established))}",
        rule.firmware and f"firmware {show_span(rule.firmware)}",
        " or ".join(rule.precisions),
    ]
    return "; ".join(part for part in parts if part) or "every chip and release"


def _one_of(values: Scalar | list[Scalar]) -> str:
    return " | ".join(map(show_value, values)) if isinstance(values, list) else show_value(values)
