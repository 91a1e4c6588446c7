"""Each rewrite on seeded random networks: the outputs stay, and no tensor keeps its name unless it keeps its values."""

from collections import Counter

import numpy as np
import pytest

from npufit.numerics.samples import random_inputs
from npufit.quantizer.balancing.centring import OffsetLabels
from npufit.quantizer.balancing.folding import fold_biases, fold_factors, fuse
from npufit.quantizer.balancing.rotation import flat_rotation, rotated
from npufit.quantizer.balancing.scaling import ScaleLabels
from npufit.quantizer.balancing.streams import residual_streams
from tests.quantize.balancing.networks import assert_same, random_cnn, random_transformer, seeds


def networks(cnns, transformers):
    return [*map(random_cnn, seeds(cnns)), *map(random_transformer, seeds(transformers))]


def changes(labels, seed):
    """A random change for each label, the opposite one for its opposite, and none for label 0."""
    values = np.random.default_rng(seed).uniform(-1, 1, labels.count // 2)
    return np.stack([values, -values], 1).reshape(-1) * (np.arange(labels.count) > 1)


def op_types(graph):
    return Counter(op.type for op in graph.ops())


def test_any_factors_of_the_labels_leave_the_outputs():
    for seed, original in enumerate(networks(30, 5)):
        held = {original.nodes[seed % len(original.nodes)]} if seed % 4 == 0 else set()
        labels = ScaleLabels(original, held, may_add=seed % 3 > 0)
        scaled = labels.scaled(np.exp(changes(labels, seed))).done()
        assert_same(original, scaled)
        assert all(scaled.node(node.name) is node for node in held)
        assert {node.name for node in original.nodes} <= {node.name for node in scaled.nodes}
        assert seed % 3 > 0 or op_types(scaled) == op_types(original)


def test_any_offsets_of_the_labels_leave_the_outputs():
    for seed, original in enumerate(networks(15, 5)):
        labels = OffsetLabels(original)
        assert_same(original, labels.shifted(changes(labels, seed)))


def test_constants_fold_away():
    folded = 0
    for original in networks(15, 5):
        without_factors, factors = fold_factors(original, ())
        result, biases = fold_biases(without_factors, ())
        assert_same(original, result)
        assert len(without_factors.nodes) == len(original.nodes) - factors
        folded += factors + biases
    assert folded > 25


def test_a_rotation_leaves_the_outputs():
    for seed in seeds(14):
        original = random_transformer(seed)
        graph = fold_factors(original, ())[0] if seed % 4 else original
        held = {graph.nodes[7 * seed % len(graph.nodes)]} if seed % 3 == 0 else set()
        streams = residual_streams(graph, held)
        assert streams
        assert_same(original, rotated(graph, streams[:: 1 + seed % 2]))


@pytest.mark.parametrize("width", [8, 15, 96, 384])
def test_the_rotation_is_orthogonal_keeps_the_ones_and_is_flat(width):
    matrix = flat_rotation(width).astype(np.float64)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(width), atol=1e-6)
    np.testing.assert_allclose(matrix.sum(0), 1, atol=1e-6)
    assert np.abs(matrix).max() * width**0.5 < 2


def test_spelt_out_operators_become_one():
    original = random_transformer(1, norm="spelt-out")
    graph = fuse(fuse(original, (), "Gelu", None)[0], (), "LayerNormalization", None)[0]
    assert not {"Erf", "Sqrt"} & set(op_types(graph))
    assert_same(original, graph, random_inputs(original))
