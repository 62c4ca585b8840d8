"""A whole job whose shapes are new at each call, on the ONNX Runtime replacement and on ONNX Runtime. For Linux.

\b
    sentences ENCODER.onnx               44 sentences of 4 to 47 tokens
    speech VOICE.onnx                    8 sentences for a Piper voice
    decode DECODER.onnx                  the --tokens after a --prompt or, with --tokens 0, the prompt itself
    seq2seq ENCODER.onnx DECODER.onnx... 30 s of sound or a --prompt, and then --tokens. The decoder is Optimum's merged
                                         one, or its two for the first and the later tokens

Each round is a fresh process for each engine, with the kernels cached. Both get the same seeded tokens, so they do the
same work. Figures are medians. The difference is the relative L2 distance between the engines' last results.
"""

from __future__ import annotations

import importlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.report import print_header, print_machine, print_row

Array: TypeAlias = NDArray[Any]
Timed: TypeAlias = Callable[[], Array]
"""The part of a job that is timed. It gives the job's last result."""

_ENGINES = "lanewise.compat.onnxruntime", "onnxruntime"
_HEAD_SIZE = 64
"""For a KV cache whose file leaves it open."""


class Settings(NamedTuple):
    prompt: int = 64
    tokens: int = 96
    room: int = 0
    """The positions of a KV cache that is bound in place, or 0 for one that is passed in and out."""
    threads: int = 1


class Model:
    """A session, and the KV cache of a decoder."""

    def __init__(self, engine: Any, path: Path, threads: int) -> None:
        options = engine.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self.engine, self.session = engine, engine.InferenceSession(str(path), options)
        self.inputs = {port.name: port.shape for port in self.session.get_inputs()}

    def run(self, offered: dict[str, Array], outputs: Sequence[str] = ()) -> dict[str, Array]:
        """The model takes the arrays that it has inputs for."""
        names = list(outputs) or [port.name for port in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, {name: offered[name] for name in self.inputs}), strict=True))

    def empty_cache(self, positions: int = 0) -> dict[str, Array]:
        return {
            name: np.zeros((1, shape[1], positions, shape[3] if isinstance(shape[3], int) else _HEAD_SIZE), np.float32)
            for name, shape in self.inputs.items()
            if name.startswith("past_key_values")
        }


def _present(past: str) -> str:
    return past.replace("past_key_values", "present")


def _tokens(count: int, low: int = 1000, high: int = 9000) -> Array:
    return np.random.default_rng(count).integers(low, high, (1, count))


def _text_feed(ids: Array, seen: int = 0) -> dict[str, Array]:
    end = seen + ids.shape[1]
    return {
        "input_ids": ids,
        "attention_mask": np.ones((1, end), np.int64),
        "token_type_ids": np.zeros_like(ids),
        "position_ids": np.arange(seen, end)[None],
    }


def sentences(models: Sequence[Model], _: Settings) -> Timed:
    feeds = [_text_feed(_tokens(length)) for length in np.random.default_rng(0).permutation(range(4, 48))]
    return lambda: [models[0].run(feed)["last_hidden_state"] for feed in feeds][-1]


def speech(models: Sequence[Model], _: Settings) -> Timed:
    def feed(phonemes: int) -> dict[str, Array]:
        ids = _tokens(2 * phonemes, 14, 38)
        ids[:, 1::2] = 0  # Piper pads after each phoneme
        without_noise = np.array([0, 1, 0], np.float32)
        return {"input": ids, "input_lengths": np.array([ids.size]), "scales": without_noise}

    feeds = [feed(phonemes) for phonemes in (40, 10, 70, 20, 50, 30, 15, 35)]
    return lambda: [models[0].run(each)["output"] for each in feeds][-1]


def _passing_the_cache(model: Model) -> Callable[[dict[str, Array]], Array]:
    cache = model.empty_cache()

    def step(feed: dict[str, Array]) -> Array:
        results = model.run(feed | cache)
        cache.update({name: results[_present(name)] for name in cache})
        return results["logits"]

    return step


def _binding_the_cache(model: Model, room: int) -> Callable[[dict[str, Array]], Array]:
    binding = model.session.io_binding()
    cache = {name: model.engine.OrtValue.ortvalue_from_numpy(array) for name, array in model.empty_cache(room).items()}
    binding.bind_output("logits")
    for name, value in cache.items():
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(_present(name), value)

    def step(feed: dict[str, Array]) -> Array:
        for name in model.inputs.keys() - cache.keys():
            binding.bind_cpu_input(name, feed[name])
        binding.bind_output("logits")  # its shape may have changed
        model.session.run_with_iobinding(binding)
        return np.asarray(binding.get_outputs()[0].numpy())

    return step


def decode(models: Sequence[Model], settings: Settings) -> Timed:
    step = _binding_the_cache(models[0], settings.room) if settings.room else _passing_the_cache(models[0])
    ids = _tokens(settings.prompt + settings.tokens)

    def read_prompt() -> Array:
        return step(_text_feed(ids[:, : settings.prompt]))[:, -1].copy()

    def generate() -> Array:
        for seen in range(settings.prompt, ids.size):
            logits = step(_text_feed(ids[:, seen : seen + 1], seen))
        return logits

    if not settings.tokens:
        return read_prompt
    read_prompt()
    return generate


def seq2seq(models: Sequence[Model], settings: Settings) -> Timed:
    encoder, first, later = models[0], models[1], models[-1]
    sound = np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32) / 4
    source = _text_feed(_tokens(settings.prompt)) | {"input_features": sound}

    def generate() -> Array:
        hidden = encoder.run(source, ["last_hidden_state"])["last_hidden_state"]
        context = {"encoder_hidden_states": hidden, "encoder_attention_mask": source["attention_mask"]}
        cache = later.empty_cache()
        for seen, token in enumerate(_tokens(settings.tokens).T):
            feed = {"input_ids": token[None], "use_cache_branch": np.array([seen > 0])}
            results = (later if seen else first).run(feed | context | cache)
            cache |= {name: results[_present(name)] for name in cache if ".decoder." in name or not seen}
        return results["logits"]

    return generate


JOBS = {job.__name__: job for job in (sentences, speech, decode, seq2seq)}


class Figures(NamedTuple):
    seconds: float
    load_seconds: float
    peak_megabytes: float


def _run_here(package: str, job: str, files: Sequence[Path], settings: Settings) -> tuple[Figures, Array]:
    start = time.perf_counter()
    engine = importlib.import_module(package)
    engine.disable_telemetry_events()
    models = [Model(engine, path, settings.threads) for path in files]
    load_seconds = time.perf_counter() - start
    timed = JOBS[job](models, settings)
    start = time.perf_counter()
    result = timed()
    seconds = time.perf_counter() - start
    peak_kilobytes = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return Figures(seconds, load_seconds, peak_kilobytes / 1024), result


def compare(job: str, files: Sequence[Path], settings: Settings, rounds: int) -> tuple[Figures, Figures, float]:
    """The figures of Lanewise and of ONNX Runtime, and the difference between their results."""

    def run(package: str) -> tuple[Figures, Array]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_run_here, package, job, files, settings).result()

    ours, theirs = (run(package)[1] for package in _ENGINES)  # which also caches the kernels
    difference = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) if ours.shape == theirs.shape else np.inf
    by_engine = zip(*([run(package)[0] for package in _ENGINES] for _ in range(rounds)), strict=True)
    lanewise, peer = (Figures(*map(statistics.median, zip(*runs, strict=True))) for runs in by_engine)
    return lanewise, peer, float(difference)


@click.command(help=__doc__)
@click.argument("job", type=click.Choice(list(JOBS)))
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--prompt", type=click.IntRange(min=1), default=64, show_default=True, help="Its length in tokens.")
@click.option("--tokens", type=click.IntRange(min=0), default=96, show_default=True, help="How many are generated.")
@click.option("--room", type=click.IntRange(min=0), default=0, help="Bind a KV cache of so many positions in place.")
@click.option("--threads", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
def main(job: str, files: Sequence[Path], prompt: int, tokens: int, room: int, threads: int, rounds: int) -> None:
    if job == "seq2seq" and (len(files) < 2 or not tokens):
        raise click.UsageError("seq2seq needs an encoder, a decoder and at least one token")
    ours, theirs, difference = compare(job, files, Settings(prompt, tokens, room, threads), rounds)
    print_machine(threads, ["lanewise", "onnxruntime"])
    costs = "Load, s", "Its load, s", "Peak, MB", "Its peak, MB"
    print_header("Job", "Lanewise, s", "ONNX Runtime, s", "Speed-up", *costs, "Difference")
    times = ours.seconds, theirs.seconds, theirs.seconds / ours.seconds, ours.load_seconds, theirs.load_seconds
    peaks = f"{ours.peak_megabytes:.0f}", f"{theirs.peak_megabytes:.0f}"
    print_row(job, *(f"{figure:.2f}" for figure in times), *peaks, f"{difference:.0e}")


if __name__ == "__main__":
    main()
