"""What an exported object computes, and how it sits in a program."""

import ctypes
import re
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lanewise as lw
from benchmarks.models import make_inputs
from tests.export import graphs
from tests.export.graphs import CODES, HOSTILE, IMAGE, INDICES, TABLE
from tests.export.library import Library, addresses, assert_agrees_with_python, assert_same_bits, needs_compiler, tool
from tests.operators.cases import CASES
from tests.runtime.test_state import accumulator
from tests.samples import raw

pytestmark = needs_compiler

STRICT = "-Wall", "-Wextra", "-pedantic", "-Werror"
PROGRAM = r"""
#include <fenv.h>
#include <float.h>
#include <stdio.h>
#include <string.h>
#include "network.h"
#include "llvm.h"
#include "network.h"

#define CHECK(claim) if (!(claim)) return fprintf(stderr, "line %d", __LINE__), 1

static unsigned char room[network_TEAM_WORKSPACE_BYTES(2) + llvm_WORKSPACE_BYTES + 64];
static network_INPUT_0_TYPE image[network_INPUT_0_ELEMENTS];
static network_INPUT_1_TYPE codes[network_INPUT_1_ELEMENTS];
static network_OUTPUT_0_TYPE features[2][network_OUTPUT_0_ELEMENTS];
static network_OUTPUT_1_TYPE scores[network_OUTPUT_1_ELEMENTS];
static llvm_INPUT_0_TYPE indices[llvm_INPUT_0_ELEMENTS];
static llvm_OUTPUT_0_TYPE rows[llvm_OUTPUT_0_ELEMENTS];
static network_team team;

static int rounds_up_and_keeps_denormals(void) {
    volatile float one = 1, least = FLT_MIN, half = least / 2, sum = one + least;
    return sum > 1 && half > 0;
}

int main(void) {
    void *workspace = room + (64 - (uintptr_t)room % 64);
    const void *inputs[] = {image, codes}, *wanted[] = {indices};
    void *first[] = {features[0], scores}, *second[] = {features[1], scores}, *found[] = {rows};
    const int shape[network_INPUT_1_RANK] = network_INPUT_1_SHAPE;
    int status;

    CHECK(shape[0] == 6 && shape[1] == 40 && sizeof codes == network_INPUT_1_BYTES);
    CHECK(network_INPUT_1_SCALE == 0.1f && 1-network_INPUT_1_ZERO_POINT == 4 && network_OUTPUT_1_ZERO_POINT == 7);
    for (int i = 0; i < network_INPUT_0_ELEMENTS; i++) image[i] = (float)(i % 97) / 7;
    CHECK(network_run(workspace, inputs, first) == 0);

    fesetround(FE_UPWARD);
    CHECK(network_run(workspace, inputs, second) == 0 && rounds_up_and_keeps_denormals());
    CHECK(memcmp(features[0], features[1], sizeof features[0]) == 0);
    for (int thread = 0; thread < 2; thread++)
        CHECK(network_run_team(workspace, inputs, second, &team, thread, 2) == 0 && rounds_up_and_keeps_denormals());
    CHECK(llvm_run(workspace, wanted, found) == 0);
    indices[9] = 50;
    status = llvm_run(workspace, wanted, found);
    CHECK(status > 0 && rounds_up_and_keeps_denormals());

    fwrite(llvm_INPUT_0_NAME, 1, sizeof llvm_INPUT_0_NAME - 1, stdout);
    printf("|%s|%s|%s", llvm_status_text(status), llvm_status_text(0), llvm_status_text(llvm_BAD_ARGUMENT));
    return 0;
}
"""


def test_float_and_quantized_results_are_pythons(network):
    assert_agrees_with_python(network, graphs.network(), [IMAGE, CODES])


@pytest.mark.parametrize(
    "compiler",
    [
        ("cc", "-std=c99", "-fPIE", "-pie"),
        ("c++", "-std=c++11", "-fno-PIE", "-no-pie"),
        pytest.param(("cc", "-std=c99", "-static"), marks=pytest.mark.sweep),
    ],
    ids=" ".join,
)
def test_two_models_in_a_strictly_compiled_program(compiler, network, lookup, tmp_path):
    if not shutil.which(compiler[0]):
        pytest.skip(f"needs {compiler[0]}")
    network.write(tmp_path), lookup.write(tmp_path), (tmp_path / "main.c").write_text(PROGRAM)
    tool(*compiler, *STRICT, "main.c", "network.o", "llvm.o", "-lm", "-o", "main", folder=tmp_path)
    assert re.search(r"GNU_STACK.* RW +0x", tool("readelf", "-lW", "main", folder=tmp_path))
    name, failure, *others = tool("./main", folder=tmp_path).split("|")
    assert (name, others) == (HOSTILE, ["success", "bad argument"])
    assert HOSTILE.replace("\0", " ") in failure and "index" in failure


def test_the_object_needs_nothing_and_keeps_nothing(network, tmp_path):
    network.write(tmp_path)
    symbols = [line.split()[-2:] for line in tool("nm", "--extern-only", "network.o", folder=tmp_path).splitlines()]
    assert symbols == [["T", "network_run"], ["T", "network_run_team"]]
    sections = tool("readelf", "-SW", "network.o", folder=tmp_path)
    # The table holds the kernels' addresses, so the loader fills it in before it becomes read-only.
    assert re.findall(r"\] (\S+) .* W[A-Z]* ", sections) == [".data.rel.ro"]


def test_state_goes_round_through_the_caller():
    library = Library(accumulator())
    seen, state = [], library.initial_state()
    for _ in range(3):
        before, *state = library(np.ones(3, np.float32), *state)
        seen.append(before.tolist())
    assert seen == [[1, 2, 3], [2, 3, 4], [3, 4, 5]]


def test_denormals_count_in_an_object():
    graph, x = lw.Graph(), np.float32([0, 1e-42, 1])
    graph.output("y", lw.ops.log(lw.ops.add(graph.input("x", x.shape), np.float32(1e-38))))
    np.testing.assert_allclose(Library(graph)(x)[0], np.log(x + np.float32(1e-38)), atol=1e-4)


def test_outputs_that_no_node_computes():
    graph = lw.Graph()
    x = graph.input("x", ())
    graph.input("unused", (0, 2))
    graph.output("same", x), graph.output("again", x), graph.output("fixed", graph.constant(TABLE))
    one = np.array(1, np.float32)
    assert_same_bits(Library(graph)(one, np.empty((0, 2), np.float32)), [one, one, TABLE])


def test_a_model_without_inputs_takes_a_null_list():
    graph = lw.Graph()
    graph.output("fixed", graph.constant(TABLE))
    library = Library(graph)
    workspace, outputs = library.workspace(), library.outputs()
    assert library.run(workspace.ctypes.data, None, addresses(outputs)) == 0
    assert_same_bits(outputs, [TABLE])


@pytest.mark.parametrize("declared", [(None, "width"), (1, 5)])
def test_a_shape_fixes_open_sizes_and_changes_fixed_ones(declared):
    assert_same_bits(Library(graphs.negation(declared), shapes={"x": TABLE.shape})(TABLE), [-TABLE])


def test_scales_along_an_axis_are_listed():
    graph = lw.Graph()
    graph.input("x", (3, 2), "int8", lw.Quantization([0.5, 0.25], [0, 0], axis=-1))
    graph.output("y", graph.input("other", (1,)))
    macros = Library(graph).macros
    assert [macros[f"INPUT_0_{fact}"] for fact in ("SCALES", "QUANTIZED_AXIS")] == ["{5.e-01f, 2.5e-01f}", "1"]


def test_calls_with_their_own_workspaces_overlap(network):
    images = [IMAGE * scale for scale in range(4)]
    expected = [network(image, CODES) for image in images]

    def repeat(index):
        for _ in range(20):
            assert_same_bits(network(images[index], CODES), expected[index])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(repeat, range(4)))


def test_bad_arguments_are_refused_and_write_no_output(lookup):
    workspace, outputs = lookup.workspace(threads=2), lookup.outputs()
    good, nothing = [workspace.ctypes.data, addresses([INDICES]), addresses(outputs)], (ctypes.c_void_p * 1)()
    for position, bad in (0, None), (0, good[0] + 32), (1, None), (1, nothing), (2, None), (2, nothing):
        assert lookup.run(*good[:position], bad, *good[position + 1 :]) == -1
    team = lookup.team()
    assert lookup.run_team(*good, None, 0, 1) == -1
    for thread, threads in (-1, 2), (2, 2), (0, 0), (0, int(lookup.macros["MAX_THREADS"]) + 1):
        assert lookup.run_team(*good, team.ctypes.data, thread, threads) == -1
    assert_same_bits(outputs, lookup.outputs())


@pytest.mark.sweep
@pytest.mark.parametrize("case", [case for case in CASES if zlib.crc32(str(case).encode()) % 4 == 0], ids=str)
def test_the_operators_cases(case):
    graph = case.graph("fixed")
    assert_agrees_with_python(Library(graph), graph, list(map(raw, case.inputs)))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["tflite", "onnx"])
def test_the_shared_models(kind, shared):
    for path in sorted((shared / "models" / kind).glob(f"*.{kind}")):
        print(path.name)
        graph = lw.read(path)
        inputs = make_inputs(graph, 128)
        shapes = {key: array.shape for key, array in zip(graph.inputs, inputs, strict=True)}
        try:
            library = Library(graph, shapes=shapes)
        except lw.UnsupportedError:
            with pytest.raises(lw.UnsupportedError):
                lw.Runtime(graph, backends=["native"])
        else:
            assert_agrees_with_python(library, graph, inputs)
