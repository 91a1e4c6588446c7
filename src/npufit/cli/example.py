import shlex
from pathlib import Path

import click

from npufit.cli.options import FILE
from npufit.report.document import Document, Section, Table, Text, Verbatim
from npufit.report.terminal import show


@click.command("example")
@click.argument("name", required=False)
@click.option("-o", "--output", type=FILE, metavar="OUT.onnx", help="Where to write it. Default: NAME.onnx.")
def command(name: str | None, output: Path | None) -> None:
    """Write a small model of a real forum case. Without NAME, list them.

    \b
    Example:
      npufit example n6_neg
    """
    from npufit.examples import build, examples, find, is_example
    from npufit.files import atomic_write, check_destination

    if name is None:
        rows = [(key, f"{one.target} {one.sdk}", one.story) for key, one in examples().items()]
        show(Document(Section([Table(("name", "target", "what happens"), rows, is_flush=True)])))
        return
    name, example = find(name)
    path, content = output or Path(f"{name}.onnx"), build(example).SerializeToString()
    check_destination(path, is_ours=is_example)
    with atomic_write(path) as stream:
        stream.write(content)
    arguments = f"{shlex.quote(str(path))} -t {example.target} --sdk {example.sdk}"
    commands = (f"npufit check {arguments}", f"npufit fix {arguments} -o fixed.onnx")
    steps = [Verbatim(f"Wrote {path}. Try:"), *(Verbatim(one, indent=1) for one in commands)]
    show(Document(Section([Text(example.story), *steps])))
