"""The result of `reduce` as text, and the question of its interactive mode."""

from pathlib import Path

import click

from npufit.reduction.forum import fault_in_words, original_data_in_words, tally_in_words
from npufit.reduction.journal import Verdict
from npufit.reduction.result import ReduceResult
from npufit.reduction.stored import SECRET_ROLES
from npufit.report.terminal import count, say, table, tell

_MOST_ROWS = 20
_ANSWERS: dict[str, Verdict] = {"y": "shows", "yes": "shows", "n": "gone", "no": "gone", "o": "other", "other": "other"}


def print_reduce(result: ReduceResult, folder: Path) -> None:
    kept = count(len(result.operators), "operator")
    say(f"Reduced {result.operators_before:,} to {kept} in {count(result.calls, 'call')}.", "good")
    table(("node", "operator"), [(node.name, node.op) for node in result.operators[:_MOST_ROWS]])
    if len(result.operators) > _MOST_ROWS:
        say(f"and {len(result.operators) - _MOST_ROWS:,} more", "faint", 2)
    say()
    say(fault_in_words(result), label="Fault: ")
    for finding in result.depends_on:
        say(finding, indent=2)
    if result.flaky:
        say(f"The check is flaky, and the reproducer may be too. {tally_in_words(result)}", "warn")
    for note in result.notes:
        say(note, "faint")
    say()
    has_secrets = any(original.role in SECRET_ROLES for original in result.original_data)
    for index, sentence in enumerate(original_data_in_words(result)):
        say(sentence, "warn" if has_secrets and not index else "plain")
    say()
    say(f"Wrote {folder}: {', '.join(result.files)}. Read report.md before you post it.")


def ask_person(folder: Path) -> Verdict:
    tell(f"Try {folder / 'model.onnx'}. Beside it are inputs.npz and expected.npz.")
    question = "Does it show the fault? [y]es, [n]o, or it fails in an[o]ther way"
    try:
        answer = click.prompt(question, type=click.Choice(list(_ANSWERS), False), show_choices=False, err=True)
    except click.Abort:
        raise KeyboardInterrupt from None
    return _ANSWERS[answer]
