"""What every vendor's reader needs to tie its own names and counts to the user's nodes."""

from typing import TypeVar

from npufit.errors import InputError
from npufit.graph import Graph, Node

Item = TypeVar("Item")


def node_called(graph: Graph, name: str) -> Node | None:
    """An unnamed node goes by its first output."""
    return graph.node(name) or graph.producers.get(name)


def first_of_length(length: int, *choices: list[Item]) -> list[Item] | None:
    """Where a vendor only counts its nodes, a group of exactly that many is taken for them. The surest comes first."""
    return next((choice for choice in choices if len(choice) == length), None)


def other_model(cause: str) -> InputError:
    return InputError(f"The log is of another model: {cause}. Give the model that was built, or leave out MODEL.")


def other_format(model: str) -> InputError:
    return InputError(f"The log is of {model}, not of an ONNX model. Leave out MODEL to read it.")


def different_builds(*files: str) -> InputError:
    return InputError(f"These are of different builds: {', '.join(files)}. Give --log the files of one.")
