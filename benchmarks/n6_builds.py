"""How often the STM32N6 rules put on the CPU, and in hybrid epochs, just the operators that ST's compiler did.

    python -m benchmarks.n6_builds FOLDER [--only TEXT]

Each folder in FOLDER holds a model.tflite or model.onnx, and ST's files of its builds as RELEASE_NAME. A build is one
release of one model. Conversions between float and integers do not count, since every QDQ model has them.
"""

from collections import Counter, defaultdict
from pathlib import Path

import click

import npufit
from npufit.errors import InputError


def builds(folder: Path) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for path in sorted(folder.glob("[0-9]*_*")):
        files[path.name.partition("_")[0]].append(path)
    return files


def differences(result, placement: str) -> list[str]:
    """Work that ST ties to no single operator must be foreseen in the same number."""
    operators = [node for node in result.nodes if not node.wrapper]
    missed = Counter(node.op for node in operators if node.placement == placement != node.predicted)
    surplus = Counter(node.op for node in operators if node.predicted == placement != node.placement)
    unnamed = [one.message for one in result.disagreements if one.node is None and one.message.startswith("Unnamed")]
    unnamed = [message for message in unnamed if ("hybrid" in message) == (placement == "hybrid")]
    return [
        *(f"missed {count} {op}" for op, count in missed.items()),
        *(f"{count} {op} too many" for op, count in surplus.items()),
        *unnamed,
    ]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", multiple=True, help="Only the models with this in their name.")
def main(folder: Path, only: tuple[str, ...]) -> None:
    totals = Counter()
    for model in sorted(folder.glob("*/model.*")):
        if only and not any(text in model.parent.name for text in only):
            continue
        for release, files in builds(model.parent).items():
            label = f"{model.parent.name} {release}"
            try:
                result = npufit.check(model, "stm32n6", sdk=release, log=files)
            except InputError as error:
                click.echo(f"{label}: left out. {error}")
                continue
            off = Counter(node.placement for node in result.nodes if not node.wrapper)
            cpu, hybrid = differences(result, "cpu"), differences(result, "hybrid")
            totals.update(builds=1, cpu=int(not cpu), hybrid=int(not hybrid))
            click.echo(
                f"{label}: {off['cpu']} on the CPU, {'; '.join(cpu) or 'as predicted'}. "
                f"{off['hybrid']} hybrid, {'; '.join(hybrid) or 'as predicted'}."
            )
    click.echo(f"Of {totals['builds']} builds, {totals['cpu']} match on the CPU, and {totals['hybrid']} in hybrid.")


if __name__ == "__main__":
    main()
