import pytest

import lanewise as lw

pytest.importorskip("huggingface_hub")
pytest.importorskip("tokenizers")

from examples import embeddings

SENTENCES = ["Share prices fell sharply on Monday.", "A kitten naps on the sofa.", "Dogs like long walks in the park."]


@pytest.fixture(scope="module")
def downloaded():
    try:
        return embeddings.download()
    except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
        pytest.skip(f"needs the Hugging Face hub: {type(error).__name__}")


def test_ranks_by_meaning_whatever_the_padding(downloaded):
    model, tokenizer = downloaded
    runtime = lw.load(model, backends=["native"])
    ranked = embeddings.rank(runtime, tokenizer, "The cat is asleep.", SENTENCES)
    assert [sentence for _, sentence in ranked] == [SENTENCES[1], SENTENCES[2], SENTENCES[0]]
    ((alone, _),) = embeddings.rank(runtime, tokenizer, "The cat is asleep.", SENTENCES[1:2])
    assert alone == pytest.approx(ranked[0][0], abs=1e-5)
