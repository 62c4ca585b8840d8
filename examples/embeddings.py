"""Rank sentences by how near their meaning is to a query's: `python examples/embeddings.py QUERY SENTENCE...`.

It needs huggingface_hub and tokenizers 1.0 or later. The first run downloads Xenova/all-MiniLM-L6-v2 (90 MB).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import CompiledTokenizer, Padding, Tokenizer, Truncation

import lanewise as lw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256


def download() -> tuple[str, str]:
    """The paths of the model and of its tokenizer."""
    return hf_hub_download(REPOSITORY, "onnx/model.onnx"), hf_hub_download(REPOSITORY, "tokenizer.json")


def read_tokenizer(path: str) -> CompiledTokenizer:
    """One that pads a batch to its longest sentence."""
    tokenizer = Tokenizer.from_file(path)
    tokenizer.truncation, tokenizer.padding = Truncation(max_length=MOST_TOKENS), Padding()
    return tokenizer.compile()


def embed(runtime: lw.Runtime, tokenizer: CompiledTokenizer, sentences: Sequence[str]) -> NDArray[Any]:
    """A unit vector for each sentence: the direction of the mean of its tokens' vectors."""
    encodings = tokenizer.encode_batch(list(sentences))
    mask = np.array([encoding.attention_mask for encoding in encodings])
    feeds = {
        "input_ids": [encoding.ids for encoding in encodings],
        "attention_mask": mask,
        "token_type_ids": [encoding.type_ids for encoding in encodings],
    }
    sums = (runtime.run(feeds)["last_hidden_state"] * mask[..., None]).sum(axis=1)
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def rank(
    runtime: lw.Runtime, tokenizer: CompiledTokenizer, query: str, sentences: Sequence[str]
) -> list[tuple[float, str]]:
    """Each sentence after its cosine similarity to the query, the most similar first."""
    vectors = embed(runtime, tokenizer, [query, *sentences])
    return sorted(zip((vectors[1:] @ vectors[0]).tolist(), sentences, strict=True), reverse=True)


@click.command(help=__doc__)
@click.argument("query")
@click.argument("sentences", nargs=-1, required=True)
def main(query: str, sentences: Sequence[str]) -> None:
    model, tokenizer = download()
    for similarity, sentence in rank(lw.load(model), read_tokenizer(tokenizer), query, sentences):
        print(f"{similarity:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
