"""Stream SmolLM2's answer to a prompt: `python examples/chat.py FOLDER PROMPT`.

FOLDER has model.onnx and tokenizer.json; docs/generation.md shows how to export them. It needs tokenizers 1.0 or later.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path

import click
import numpy as np
from tokenizers import Tokenizer

import lanewise as lw

TEMPLATE = (
    "<|im_start|>system\nYou are a helpful AI assistant.<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


def generate(runtime: lw.Runtime, prompt: Sequence[int]) -> Iterator[int]:
    """The likeliest token, again and again. The runtime holds the KV cache, so each run is given only new tokens."""
    runtime.reset()
    tokens, seen = list(prompt), 0
    while True:
        feed = {
            "input_ids": [tokens],
            "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
            "position_ids": [range(seen, seen + len(tokens))],
        }
        logits = runtime.run({name: feed[name] for name in runtime.inputs})["logits"]
        tokens, seen = [int(logits[0, -1].argmax())], seen + len(tokens)
        yield tokens[0]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("prompt")
@click.option("--most", default=256, type=click.IntRange(0), show_default=True, help="The most tokens of the answer.")
def main(folder: Path, prompt: str, most: int) -> None:
    runtime = lw.load(folder / "model.onnx", state={"past_key_values.*": "present.*"})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    end, stream = tokenizer.token_to_id("<|im_end|>"), tokenizer.decode_stream()
    tokens = generate(runtime, tokenizer.encode(TEMPLATE.format(prompt)).ids)
    for token in takewhile(lambda token: token != end, islice(tokens, most)):
        click.echo(stream.step(token) or "", nl=False)  # None until a character is whole
    click.echo()


if __name__ == "__main__":
    main()
