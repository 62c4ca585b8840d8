import pytest

import lanewise as lw

pytest.importorskip("huggingface_hub")
pytest.importorskip("tokenizers", minversion="1")

from examples import embeddings

SENTENCES = ["Share prices fell sharply on Monday.", "A kitten naps on the sofa.", "The baby is sleeping."]


@pytest.fixture(scope="module")
def downloaded():
    try:
        return embeddings.download()
    except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
        pytest.skip(f"needs the Hugging Face hub: {type(error).__name__}")


def test_ranks_by_meaning_whatever_the_padding(downloaded):
    runtime, tokenizer = lw.load(downloaded[0], backends=["native"]), embeddings.read_tokenizer(downloaded[1])
    ranked = embeddings.rank(runtime, tokenizer, "The cat is asleep.", SENTENCES)
    assert [sentence for _, sentence in ranked] == [SENTENCES[1], SENTENCES[2], SENTENCES[0]]
    ((alone, _),) = embeddings.rank(runtime, tokenizer, "The cat is asleep.", SENTENCES[1:2])
    assert alone == pytest.approx(ranked[0][0], abs=1e-5)
