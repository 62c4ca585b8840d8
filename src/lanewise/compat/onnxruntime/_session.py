"""The session."""

from __future__ import annotations

import copy
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lanewise.compat.onnxruntime import _errors as errors
from lanewise.compat.onnxruntime._binding import IOBinding
from lanewise.compat.onnxruntime._descriptions import ModelMetadata, NodeArg
from lanewise.compat.onnxruntime._environment import CPU, ProviderOptions, Providers, check_providers
from lanewise.compat.onnxruntime._errors import Fail, InvalidArgument, Status
from lanewise.compat.onnxruntime._maps import zip_maps
from lanewise.compat.onnxruntime._model import Model
from lanewise.compat.onnxruntime._options import RunOptions, SessionOptions
from lanewise.compat.onnxruntime._profile import Profile
from lanewise.compat.onnxruntime._values import OrtValue
from lanewise.graph.dtypes import Array


class InferenceSession:
    """An ONNX model, given its path or its bytes, ready to run from any number of threads."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, (str, os.PathLike, bytes)):
            raise TypeError(f"a model is given as a path or as bytes, not as a {type(path_or_bytes).__name__}")
        options = sess_options or SessionOptions()
        if not isinstance(options, SessionOptions):
            raise TypeError(f"sess_options must be this module's SessionOptions, not {options!r}")
        options = options._snapshot()
        try:
            check_providers(providers, provider_options)
        except ValueError as error:
            warnings.warn(f"{error}; using {CPU}", stacklevel=2)
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._loaded = model = Model(source, options)
        inputs, outputs = model.description.inputs, model.description.outputs
        # Libraries read these five of the original's private attributes.
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options, self._inputs_meta, self._outputs_meta = options, list(inputs), list(outputs)
        self._positions = {entry.name: position for position, entry in enumerate(outputs)}
        self._zip_maps = zip_maps(model.runtime.outputs)
        self._profile = Profile(model, options.profile_file_prefix) if options.enable_profiling else None
        self._profile_start = self._profile.started_ns if self._profile else 0

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Array]:
        """The outputs of these names, or all of them for None or []. An input is an array, a list or an OrtValue."""
        results: list[Any] = self._results(input_feed, run_options)
        if self._zip_maps:
            for position, zip_map in self._zip_maps.items():
                if not output_names or position in map(self._positions.get, output_names):
                    results[position] = zip_map(results[position])
        if not output_names:
            return results
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list, such as [{output_names!r}]")
        try:
            return [results[self._positions[name]] for name in output_names]
        except KeyError as error:
            known = list(self._positions)
            raise InvalidArgument.with_message(f"Invalid output name:{error.args[0]}; the names are {known}") from None

    def _results(
        self, feed: Mapping[str, Any], options: RunOptions | None, out: Mapping[str, Array] | None = None
    ) -> list[Array]:
        if options is not None and options.terminate:
            raise Fail.with_message("the run's options have the terminate flag set")
        return (self._profile or self._loaded).run(feed, out)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        results: list[Any] = self.run(output_names, input_dict_ort_values, run_options)
        if any(result is None or isinstance(result, list) for result in results):
            raise errors.NotImplemented.with_message(
                "an OrtValue holds only a tensor; call run, which gives lists and None"
            )
        return list(map(OrtValue, results))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, which then calls `callback(outputs, user_data, error)`. The error is "" on success."""
        feed = dict(input_feed)
        self._loaded.check_complete(feed)

        def work() -> None:
            try:
                results, reason = self.run(output_names, feed, run_options), ""
            except Exception as error:
                results, reason = [], error.reason if isinstance(error, Status) and error.reason else str(error)
            callback(results, user_data, reason)

        threading.Thread(target=work, name="lanewise-run-async").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(self, run_options)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return self._loaded.description.overridable

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._loaded.description.metadata)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        check_providers(providers, provider_options)

    def enable_fallback(self) -> None:
        """Does nothing, since there is one provider."""

    disable_fallback = enable_fallback

    def end_profiling(self) -> str:
        """Write the profile and give its path, which is "" unless the options had `enable_profiling`."""
        profile, self._profile = self._profile, None
        return profile.write() if profile else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profile_start
