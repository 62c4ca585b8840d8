"""Runs Optimum and sentence-transformers on one engine, and saves the results: ENGINE FOLDER RESULTS.npz

A model that FOLDER lacks is exported there first, tiny and with random weights.
"""

import sys
from pathlib import Path

import numpy as np

ENGINE, FOLDER, RESULTS = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
if ENGINE == "lanewise":
    import lanewise.compat

    lanewise.compat.install()

import onnxruntime  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from optimum import onnxruntime as optimum  # noqa: E402
from sentence_transformers import SentenceTransformer  # noqa: E402

TEXTS = ["a kitten naps on the sofa", "prices fell on monday and rose again on tuesday", "hi"]
TOKENS = torch.tensor([[0, 0, 0, 11, 25, 37], [12, 48, 33, 17, 29, 40]])
COMMON = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
COMMON |= {"bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
WHISPER = {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
MODELS = {
    "llama": (
        optimum.ORTModelForCausalLM,
        transformers.LlamaConfig(**COMMON, intermediate_size=48, num_key_value_heads=2, initializer_range=0.2),
    ),
    "t5": (optimum.ORTModelForSeq2SeqLM, transformers.T5Config(**COMMON, d_kv=8, d_ff=48, num_layers=2)),
    "whisper": (
        optimum.ORTModelForSpeechSeq2Seq,
        transformers.WhisperConfig(**COMMON, **WHISPER, begin_suppress_tokens=None, init_std=0.2),
    ),
    "bert": (optimum.ORTModelForFeatureExtraction, transformers.BertConfig(**COMMON, intermediate_size=48)),
}


def export(name):
    kind, config = MODELS[name]
    source = FOLDER / f"{name}-torch"
    torch.manual_seed(0)
    kind.auto_model_class.from_config(config).save_pretrained(source)
    options = {"use_merged": True} if name == "whisper" else {}
    kind.from_pretrained(source, export=True, **options).save_pretrained(FOLDER / name)
    if name == "bert":
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({*" ".join(TEXTS).split()})]
        (source / "vocab.txt").write_text("\n".join(words))
        transformers.BertTokenizerFast(source / "vocab.txt").save_pretrained(FOLDER / name)


def run(name, model):
    padded = {"input_ids": TOKENS, "attention_mask": (TOKENS != 0).long()}
    if name == "bert":
        return {"states": model(**padded, token_type_ids=torch.zeros_like(TOKENS)).last_hidden_state}
    audio = {"input_features": torch.randn(2, 80, 3000, generator=torch.Generator().manual_seed(0))}
    inputs = audio if name == "whisper" else padded
    greedy = model.generate(**inputs, max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
    beams = model.generate(**inputs, max_new_tokens=3, num_beams=2)
    return {"tokens": greedy.sequences, "logits": torch.stack(greedy.logits), "beams": beams}


results = {}
for name, (kind, _) in MODELS.items():
    if not (FOLDER / name).exists():
        export(name)
    for is_bound in False, True:
        model = kind.from_pretrained(FOLDER / name, use_io_binding=is_bound)
        assert model.use_io_binding == is_bound
        results |= {f"{name}, bound {is_bound}: {part}": array for part, array in run(name, model).items()}
results["embeddings"] = SentenceTransformer(str(FOLDER / "bert"), backend="onnx").encode(TEXTS, batch_size=2)
assert onnxruntime.InferenceSession.__module__.startswith(ENGINE)
np.savez(RESULTS, **results)
