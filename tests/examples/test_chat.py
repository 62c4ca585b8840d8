import itertools

import numpy as np
import pytest

import lanewise as lw
from benchmarks import generation
from lanewise import ops

pytest.importorskip("tokenizers", minversion="1")

from examples import chat

WORDS = 16


def counting_decoder():
    """Its next token is the sum of the last one and of all that it has seen, each weighted by its position."""
    graph = lw.Graph()
    ids, positions = (graph.input(name, (1, "new"), "int64") for name in ("input_ids", "position_ids"))
    weighted = ops.reshape(ops.cast(ops.multiply(ids, positions), "float32"), (1, 1, -1, 1))
    graph.output("present.0", cache := ops.concat([graph.input("past_key_values.0", (1, 1, "past", 1)), weighted], 2))
    following = ops.remainder(ops.add(ids, ops.cast(ops.sum(cache), "int64")), WORDS)
    identity = np.eye(WORDS, dtype=np.float32) + np.float32(1 / 3)
    graph.output("logits", ops.fully_connected(ops.take(np.eye(WORDS, dtype=np.float32), following, 0), identity))
    return lw.Runtime(graph, state=generation.STATE)


def test_each_answer_starts_afresh_and_remembers_its_own_tokens():
    runtime = counting_decoder()
    for prompt in [3, 5, 2], [7]:
        expected = list(prompt)
        for _ in range(6):
            expected.append((expected[-1] + int(np.dot(expected, range(len(expected))))) % WORDS)
        assert list(itertools.islice(chat.generate(runtime, prompt), 6)) == expected[len(prompt) :]


def test_the_benchmark_counts_the_weights_that_a_token_reads():
    runtime = counting_decoder()
    assert WORDS * WORDS * 4 <= generation.streamed_weight_bytes(runtime) < 2 * WORDS * WORDS * 4
    assert generation.token_after(runtime, prompt=10, tokens=4)[2] == 12 * 4
