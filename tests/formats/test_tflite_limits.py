"""Small .tflite files that describe far more work or memory than they hold."""

import copy
import functools

import numpy as np
import pytest

import lanewise as lw
from lanewise import limits
from tests.formats.builder import schema
from tests.formats.test_tflite_subgraphs import branch, composite, unary


def shared(table):
    """The table is written once, and every use of it points there."""
    table.Pack = functools.cache(table.Pack)
    return table


def test_too_many_operators_are_refused_before_they_are_read(m, monkeypatch):
    m.operator("NEG", [m.input((1,))])
    m.operators *= 11
    monkeypatch.setattr(limits, "MAX_NODES", 10)
    with pytest.raises(lw.UnsupportedError, match=r"^11 nodes"):
        lw.read(m.content())


def test_tensors_that_share_a_long_name(m):
    m.operator("NEG", [m.input((1,))])
    m.tensors[0].name, m.subgraph.outputs = "long" * 2000, list(range(2000))
    m.tensors[:] = [shared(m.tensors[0])] * 2000
    with pytest.raises(lw.ModelFormatError, match="cannot be read"):
        lw.read(m.content())


def test_outputs_that_repeat_a_long_name(m):
    m.operator("NEG", [m.input((1,))])
    m.tensors[1].name, m.subgraph.outputs = "long" * 2000, [1] * 2000
    with pytest.raises(lw.ModelFormatError, match="far more than the file holds"):
        lw.read(m.content())


def test_subgraphs_that_share_their_tensors(m):
    first = unary(m, "NEG")
    called = shared(m.model.subgraphs[first])
    called.tensors += [shared(schema.TensorT())] * 2000
    m.model.subgraphs += [called] * 100
    x = m.input((2,))
    for index in range(first, first + 100):
        x = composite(m, [x], index)
    with pytest.raises(lw.ModelFormatError, match="cannot be read"):
        lw.read(m.content())


def test_a_called_subgraph_counts_its_operands(m, monkeypatch):
    monkeypatch.setattr(limits, "_SPARE_CONVERSIONS", 0)
    inner, x = m.another(), m.input((2,))
    inner.operator("CONCATENATION", [inner.input((2,))] * 2000)
    for _ in range(40):
        composite(m, [x], inner.index)
    with pytest.raises(lw.UnsupportedError, match="too many times"):
        lw.read(m.content())


def test_each_branch_counts_the_resources_that_it_carries(m, monkeypatch):
    monkeypatch.setattr(limits, "_SPARE_CONVERSIONS", 0)
    x, flag, index = m.input((2,)), m.input((), "bool", feed=1), unary(m, "NEG")
    for number in range(60):
        handle = m.operator("VAR_HANDLE", [], schema.VarHandleOptionsT("", str(number)), dtype="resource")
        m.operator("ASSIGN_VARIABLE", [handle, x], count=0)
    for _ in range(60):
        x = branch(m, flag, [x], index, index)
    with pytest.raises(lw.UnsupportedError, match="too many times"):
        lw.read(m.content())


def _variable(m):
    m.tensors[index := m.tensor((1 << 16,))].isVariable = True
    return index


def _sparse(m):
    index, vector = m.constant([1], "float32"), schema.SparseIndexVector.Int32Vector
    level = schema.DimensionMetadataT(1, 0, vector, schema.Int32VectorT([0, 1]), vector, schema.Int32VectorT([0]))
    m.tensors[index].shape, m.tensors[index].sparsity = [1 << 16], schema.SparsityParametersT([0], None, [level])
    return index


def _range(m):
    return m.operator("RANGE", [m.constant(bound, "float32") for bound in (0, 1 << 16, 1)])


def _unpacked(m):
    if not m.tensors:
        return m.packed(np.zeros(1 << 18, int), 2, (1, 0))
    m.tensors.append(copy.copy(m.tensors[0]))
    return len(m.tensors) - 1


@pytest.mark.parametrize("make", [_variable, _sparse, _range, _unpacked])
def test_what_is_made_while_reading_adds_up(m, make):
    """Each takes a quarter of a MiB."""
    for _ in range(5):
        m.operator("SHAPE", [make(m)], dtype="int32")
    with pytest.raises(lw.OutOfMemoryError, match=r"operator .*with the rest of the model, but max_memory"):
        lw.load(m.content(), max_memory=1 << 20)


def test_variables_of_one_name_are_numbered(m):
    m.subgraph.outputs = [m.tensor((1,)) for _ in range(3)]
    for tensor in m.tensors:
        tensor.name, tensor.isVariable = "state", True
    assert list(lw.read(m.content()).variables) == ["state_3", "state_4", "state_5"]
