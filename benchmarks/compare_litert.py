"""Whether `compare --traces` blames nothing when LiteRT is the device, and finds a fault that is planted in it.

    python -m benchmarks.compare_litert MODEL.tflite ... [--faults 2]

The healthy device is LiteRT with its optimised kernels, which round otherwise than its reference kernels. A fault
shifts the result of one seeded convolution by a column, or halves it, and LiteRT runs the rest of the model from that.
"""

import time
from pathlib import Path

import click
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import npufit
from npufit.graph import load
from npufit.numerics.samples import random_inputs


def traces_of(model: Path, graph, feeds) -> dict[str, np.ndarray]:
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    device = Interpreter(str(model), experimental_op_resolver_type=resolver, experimental_preserve_all_tensors=True)
    device.allocate_tensors()
    tensors = graph.source.imported.tensors
    for name, array in feeds.items():
        device.set_tensor(tensors[name].position, array)
    device.invoke()
    return {name: device.get_tensor(tensor.position) for name, tensor in tensors.items()}


def with_fault(graph, feeds, healthy, name: str, *, is_shift: bool) -> dict[str, np.ndarray]:
    file = graph.source.imported
    quant, right = file.tensors[name].quant, healthy[name]
    halved = quant.quantize(quant.dequantize(right) / 2) if quant else right / 2
    given = feeds | {name: np.roll(right, 1, axis=2) if is_shift and right.shape[2] > 1 else halved}
    return given | file.run(given, [one for one in healthy if one not in given])


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--faults", default=2)
def main(models: tuple[Path, ...], faults: int) -> None:
    for model in models:
        graph = load(model)
        feeds, started = random_inputs(graph), time.process_time()
        healthy = traces_of(model, graph, feeds)
        result = npufit.compare(model, traces=healthy)
        blamed = [f"#{one.index} {one.op} ({one.code}, {one.error:.1%})" for one in result.culprits]
        click.echo(
            f"{model}: {result.verdict}, {result.judged} of {len(result.layers)} layers judged "
            f"in {time.process_time() - started:.1f} s, blamed: {', '.join(blamed) or 'none'}"
        )
        convolutions = [one for one in graph.source.imported.operators if one.type.endswith("CONV_2D")]
        for number, at in enumerate(np.random.default_rng(0).permutation(len(convolutions))[:faults]):
            planted = convolutions[at]
            traces = with_fault(graph, feeds, healthy, planted.name, is_shift=number % 2 == 0)
            found = [one.index for one in npufit.compare(model, traces=traces).culprits]
            click.echo(f"  planted in #{planted.position}, blamed: {found}")


if __name__ == "__main__":
    main()
