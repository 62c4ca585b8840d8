"""A session's model: what it declares, and runtimes for it.

The original accepts feeds that one graph of ours cannot: sizes that share a name and differ, an array for a scalar,
and a value for an initializer. The first such feed builds a *variant* of the graph, whose inputs are declared to fit.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise import settings
from lanewise.compat.onnxruntime import _errors as errors
from lanewise.compat.onnxruntime._descriptions import Description, Shapes
from lanewise.compat.onnxruntime._environment import default_seed
from lanewise.compat.onnxruntime._options import DATA_FOLDER, SessionOptions
from lanewise.compat.onnxruntime._values import OrtValue, type_name
from lanewise.errors import Error, InvalidParameterError
from lanewise.graph.dtypes import DTYPES, Array
from lanewise.model_cache import loading
from lanewise.model_cache.request import Request
from lanewise.process import cached_property
from lanewise.runtime.options import Options
from lanewise.runtime.runtime import ProcessOptions, Runtime

if TYPE_CHECKING:  # a session from the model cache imports no graph and no format
    from lanewise.compat.onnxruntime._reading import ParsedModel
    from lanewise.graph.graph import Graph
    from lanewise.graph.source import Source

_KEPT_VARIANTS = 4


def cache_request(model: str | bytes, options: SessionOptions) -> Request | None:
    """What a session asks of the model cache, or None if that cannot serve it."""
    if options._initializers or options._external_initializers or options.optimized_model_filepath:
        return None
    options = options._snapshot()
    if folder := options._entries.get(DATA_FOLDER):  # the model may be read after a change of directory
        folder = options._entries[DATA_FOLDER] = os.path.abspath(folder)
    if not (files := loading.open_files(model, Options(), folder)):
        return None
    purpose = "onnxruntime", options._cache_key(), default_seed()
    return Request(files, purpose, _Reader(files.model, options, default_seed()))


class _Reader:
    def __init__(self, model: str | bytes, options: SessionOptions, seed: int | None) -> None:
        self.model, self.options, self.seed = model, options, seed

    def parse(self, weights: Source) -> ParsedModel:
        from lanewise.compat.onnxruntime._reading import ParsedModel

        return ParsedModel(self.model, self.options, self.seed, weights)

    def __call__(self, weights: Source, /) -> tuple[Graph, Description]:
        return self.parse(weights).declared()


class Model:
    description: Description

    def __init__(self, source: str | bytes, options: SessionOptions) -> None:
        self._threads = options.intra_op_num_threads if options.intra_op_num_threads > 0 else None
        with errors.translated():
            if request := settings.caches_models() and cache_request(source, options):
                self._request = request
                self.runtime, self.description = loading.load(request, ProcessOptions(self._threads))
            else:
                self.runtime, self.description = self._load(_Reader(source, options, default_seed()))
        self._shapes, self._required = self.description.shapes, self.description.required
        self._dtypes = {name: DTYPES[dtype].numpy for name, dtype in self.description.dtypes.items()}
        self._optional = {entry.name for entry in self.description.inputs if entry.type.startswith("optional(")}
        self._sequences = {entry.name for entry in self.description.inputs if "seq(" in entry.type}
        self._variants = {tuple((name, self._shapes[name]) for name in self._required): self.runtime}

    def _load(self, reader: _Reader) -> tuple[Runtime, Description]:
        from lanewise.graph.source import Source

        self._parsed = parsed = reader.parse(weights := Source())
        graph, description = parsed.declared()
        runtime = Runtime(graph, threads=self._threads)
        weights.finish_loading()
        if reader.options.optimized_model_filepath:
            parsed.write_optimized()
        return runtime, description

    @cached_property
    def _parsed(self) -> ParsedModel:
        """After a load by way of the model cache, the first variant reads the model."""
        reader = self._request.read
        assert isinstance(reader, _Reader)
        with self._request.files.reading() as weights:
            parsed = reader.parse(weights)
            parsed.open_external_data()
        return parsed

    def run(self, feed: Mapping[str, Any], out: Mapping[str, Array] | None = None) -> list[Array]:
        """Try `runtime`, the variant that ran last. Names and shapes are only looked at if that refuses the feed."""
        dtypes = self._dtypes
        for name, array in feed.items():
            if type(array) is not np.ndarray or array.dtype is not dtypes.get(name):
                feed = self.arrays(feed)
                break
        try:
            return list(self.runtime.run(feed, out=out).values())
        except InvalidParameterError:
            pass
        except Error as error:
            raise errors.status_of(error) from None
        return self._run_variant(self.arrays(feed), out)

    def check_complete(self, feed: Mapping[str, Any]) -> None:
        if missing := [name for name in self._required if name not in feed and name not in self._optional]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")

    def arrays(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        self.check_complete(feed)
        if unknown := [name for name in feed if name not in self._dtypes]:
            raise errors.InvalidArgument.with_message(
                f"Invalid input name: {unknown[0]}; the names are {list(self._dtypes)}"
            )
        fed = [name for name in self._dtypes if name in self._required or feed.get(name) is not None]
        return {name: self._checked(name, feed.get(name)) for name in fed}

    def _checked(self, name: str, given: Any) -> Array | list[Array] | None:
        if given is None and name in self._optional:
            return None
        return (_as_sequence if name in self._sequences else _as_array)(name, given, self._dtypes[name])

    def _run_variant(self, arrays: dict[str, Array], out: Mapping[str, Array] | None) -> list[Array]:
        shapes = _fitted({name: self._shapes[name] for name in arrays}, arrays)
        with errors.translated():
            runtime = self._variant(shapes)
            results = list(runtime.run(arrays, out=out).values())
        self.runtime = runtime
        return results

    def _variant(self, shapes: Shapes) -> Runtime:
        """A runtime for inputs that are declared with these shapes."""
        key = tuple(shapes.items())
        if (variant := self._variants.get(key)) is None:
            parsed = self._parsed  # it holds the weights, and another thread may replace it
            variant = Runtime(parsed.graph(shapes), threads=self._threads)
            self._variants = dict([*self._variants.items(), (key, variant)][-_KEPT_VARIANTS:])
        return variant


def _as_array(name: str, given: Any, dtype: np.dtype[Any]) -> Array:
    """A list is converted to the input's type, and an array must have it."""
    if isinstance(given, list):
        try:
            return np.array(given, dtype)
        except MemoryError:
            raise errors.RuntimeException.with_message(
                f'the list for the input "{name}" is too large to copy'
            ) from None
        except (OverflowError, TypeError, ValueError) as error:
            raise RuntimeError(f'the list for the input "{name}" is not a tensor of {dtype}: {error}') from None
    if given is None:
        raise errors.Fail.with_message(f'the input "{name}" is not optional, so it cannot be None')
    if not isinstance(given, (np.ndarray, OrtValue)):
        raise RuntimeError(f'the input "{name}" must be an array, a list or an OrtValue, not a {type(given).__name__}')
    if (array := np.asarray(given)).dtype != dtype and (actual := type_name(array.dtype)) != type_name(dtype):
        raise errors.InvalidArgument.with_message(
            f'Unexpected input data type. Actual: ({actual}) , expected: ({type_name(dtype)}) for the input "{name}"'
        )
    return array


def _as_sequence(name: str, given: Any, dtype: np.dtype[Any]) -> list[Array]:
    if not isinstance(given, list):
        raise errors.InvalidArgument.with_message(f'the input "{name}" must be a list, not a {type(given).__name__}')
    return [_as_array(f"{name}[{index}]", item, dtype) for index, item in enumerate(given)]


def _fitted(declared: Shapes, arrays: Mapping[str, Array]) -> Shapes:
    """The declared shapes, without the names that stand for several sizes here, and with scalars of any rank."""
    sizes: dict[int | str | None, set[int]] = {}
    for name, shape in declared.items():
        if not shape:
            continue
        actual = arrays[name].shape
        if len(shape) != len(actual):
            raise errors.InvalidArgument.with_message(
                f"Invalid rank for input: {name} is {shape}, so it cannot be {actual}"
            )
        for wanted, size in zip(shape, actual, strict=True):
            if isinstance(wanted, int) and wanted != size:
                raise errors.InvalidArgument.with_message(
                    f"Got invalid dimensions for input: {name} is {shape}, so it cannot be {actual}"
                )
            sizes.setdefault(wanted, set()).add(size)
    return {
        name: (None,) * arrays[name].ndim
        if shape == ()
        else shape and tuple(size if len(sizes[size]) == 1 else None for size in shape)
        for name, shape in declared.items()
    }
