"""A stand-in for `tflite_runtime.interpreter` and `ai_edge_litert.interpreter`.

Tensors go by the file's own indices. Each error is an `lw.Error` that is also of the type that LiteRT raises.
"""

from __future__ import annotations

import enum
import functools
import operator
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lanewise.compat._subgraphs import Resources, Subgraph
from lanewise.compat.tflite_file import ModelFile, SubgraphFile
from lanewise.errors import Error, InvalidParameterError, InvalidStateError
from lanewise.graph.dtypes import Array

__all__ = ["Delegate", "Interpreter", "InterpreterWithCustomOps", "OpResolverType", "SignatureRunner", "load_delegate"]

_VIEW_IS_HELD = (
    "There is at least 1 reference to internal data in the interpreter: an array from tensor(), or a slice of one. "
    "Keep the function that tensor() returns, and call it each time"
)


class OpResolverType(enum.Enum):
    """LiteRT's sets of kernels. Every one of them runs Lanewise's own."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class _NoDeviceError(InvalidParameterError, OSError):
    """LiteRT raises OSError for a delegate whose library is absent, and ValueError for one whose device is."""


class Delegate:
    """A delegate's name. Its library is never opened."""

    def __init__(self, library: str, options: Mapping[str, Any] | None = None) -> None:
        if "edgetpu" in os.path.basename(os.fsdecode(library)):  # programs then choose their model for the CPU
            raise _NoDeviceError(f"Failed to load delegate from {library}: Lanewise cannot use an Edge TPU")
        self._library = library

    def __repr__(self) -> str:
        return f"Delegate({self._library!r})"


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> Delegate:
    """A delegate, which an `Interpreter` accepts and ignores with a warning. The Edge TPU's fails to load."""
    return Delegate(library, options)


class Interpreter:
    """A TFLite model, run through LiteRT's calls. It belongs to one thread at a time.

    `num_threads` defaults to 1. Of the experimental options, only `experimental_preserve_all_tensors` has an effect.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | bytearray | memoryview | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        if not isinstance(experimental_op_resolver_type, OpResolverType):
            raise InvalidParameterError(f"expected an OpResolverType, not {experimental_op_resolver_type!r}")
        if num_threads is not None and (not isinstance(num_threads, int) or num_threads < 1):
            raise InvalidParameterError(f"num_threads must be an int of at least 1, not {num_threads!r}")
        model, resources = _open(model_path, model_content), Resources()
        self._signatures = model.outline.signatures
        files = [SubgraphFile(model, index) for index in range(len(model.outline.subgraphs))]
        self._subgraphs = [
            Subgraph(file, resources, threads=num_threads or 1, preserve=experimental_preserve_all_tensors)
            for file in files
        ]
        self._main = self._subgraphs[0]
        self._lent: dict[int, Array] = {}
        self._lenders: dict[int, Array] = {}
        self.experimental_compress_quantization_zero_points = experimental_compress_quantization_zero_points
        if experimental_delegates:
            warnings.warn(f"Lanewise runs on the CPU, and ignores {list(experimental_delegates)}", stacklevel=2)

    def allocate_tensors(self) -> None:
        """Prepare for the inputs' shapes. After a change of shape, this also resets the variable tensors."""
        if self._lenders:
            self._check_views()
        self._main.allocate()

    def resize_tensor_input(self, input_index: int, tensor_size: ArrayLike, strict: bool = False) -> None:
        """Change an input's shape, for the next `allocate_tensors`. With `strict`, only where its signature has -1."""
        if self._lenders:
            self._check_views()
        if (sizes := np.asarray(tensor_size, np.int32)).ndim != 1:
            raise InvalidParameterError(f"a shape is a list of sizes, not {tensor_size!r}")
        self._main.resize(input_index, tuple(sizes.tolist()), strict)

    def set_tensor(self, tensor_index: int, value: ArrayLike) -> None:
        """Copy in an array of exactly the tensor's type and shape."""
        self._main.write(tensor_index, value)

    def invoke(self) -> None:
        """Compute the outputs from the inputs. Other Python threads run meanwhile."""
        if self._lenders:
            self._check_views()
        self._main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        """A writable copy of any tensor, or a NumPy scalar if it has no dimensions."""
        subgraph = self._subgraph(subgraph_index) if subgraph_index else self._main
        array = subgraph.arrays.get(tensor_index)
        return _copied(subgraph.read(tensor_index) if array is None else array)

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives a view of a tensor's memory, writable for an input or output.

        The function may be kept. While one of its views is, the interpreter refuses to resize, allocate or invoke.
        """
        return functools.partial(self._view, tensor_index)

    def reset_all_variables(self) -> None:
        """Clear the variable tensors, such as an LSTM's state. As in LiteRT, resource variables keep their values."""
        self._main.reset_variable_tensors()

    def get_input_details(self) -> list[dict[str, Any]]:
        """Each input's name, index, shape, type and quantization."""
        return list(map(self._main.details, self._main.file.outline.inputs))

    def get_output_details(self) -> list[dict[str, Any]]:
        """Each output's name, index, shape, type and quantization."""
        return list(map(self._main.details, self._main.file.outline.outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[dict[str, Any]]:
        """The name, index, shape, type and quantization of every tensor of a subgraph."""
        subgraph = self._subgraph(subgraph_index)
        return list(map(subgraph.details, range(subgraph.file.outline.tensor_count)))

    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        """The names of each signature's inputs and outputs."""
        signatures = self._signatures
        return {
            key: {"inputs": list(entry.inputs), "outputs": list(entry.outputs)} for key, entry in signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        """A function from a signature's inputs to its outputs. A model with one signature needs no key."""
        keys = list(self._signatures)
        return SignatureRunner(self, keys[0] if signature_key is None and len(keys) == 1 else signature_key)

    # LiteRT's names for these are private, but programs call them.

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        signatures = self._signatures
        return {
            key: {"inputs": dict(entry.inputs), "outputs": dict(entry.outputs)} for key, entry in signatures.items()
        }

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> dict[str, Any]:
        return self._subgraph(subgraph_index).details(tensor_index)

    def _get_ops_details(self) -> list[dict[str, Any]]:
        return self._main.file.contents.operators()

    def _get_op_details(self, op_index: int) -> dict[str, Any]:
        if not 0 <= op_index < len(operators := self._get_ops_details()):
            raise InvalidParameterError(f"Invalid node index {op_index}; the model has {len(operators)} operators")
        return operators[op_index]

    def _subgraph(self, index: int) -> Subgraph:
        if not 0 <= operator.index(index) < len(self._subgraphs):
            raise InvalidParameterError(f"Invalid subgraph index {index}; the model has {len(self._subgraphs)}")
        return self._subgraphs[index]

    def _view(self, index: int) -> Array:
        """A view of a tensor's memory. All its views and slices share one base array, the lender, whose reference
        count tells whether the caller still holds any."""
        self._main.save_input(index)
        array = self._main.arrays.get(index)
        if array is None or self._lent.get(index) is not array:
            self._lent[index] = array = self._main.read(index)
            self._lenders[index] = np.asarray(_Memory(array))
        return self._lenders[index].view()

    def _check_views(self) -> None:
        if max(map(sys.getrefcount, self._lenders.values())) > 2:  # the dict's reference, and the argument
            raise InvalidStateError(_VIEW_IS_HELD)


class InterpreterWithCustomOps(Interpreter):
    """An `Interpreter` that ignores LiteRT's registerers, with a warning. Custom operators are written in Python."""

    def __init__(self, custom_op_registerers: Sequence[Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if custom_op_registerers:
            warnings.warn(f"Lanewise ignores the registerers {list(custom_op_registerers)}", stacklevel=2)


class SignatureRunner:
    """One signature of a model. It shares its tensors, and the model's resource variables, with the interpreter."""

    def __init__(self, interpreter: Interpreter | None = None, signature_key: str | None = None) -> None:
        if interpreter is None:
            raise InvalidParameterError("a SignatureRunner needs an interpreter")
        if signature_key not in (signatures := interpreter._signatures):
            raise InvalidParameterError(f"there is no signature {signature_key!r}; the keys are {list(signatures)}")
        index, self._inputs, self._outputs = signatures[signature_key]
        self._subgraph = interpreter._subgraphs[index]

    def __call__(self, /, **kwargs: ArrayLike) -> dict[str, Any]:
        """Run on arrays of any shapes that the model allows, given by name."""
        if kwargs.keys() != self._inputs.keys():
            raise InvalidParameterError(f"the signature takes the inputs {list(self._inputs)}, not {list(kwargs)}")
        subgraph, arrays = self._subgraph, [(index, np.asarray(kwargs[name])) for name, index in self._inputs.items()]
        for index, array in arrays:
            subgraph.resize(index, array.shape)
        subgraph.allocate()
        subgraph.forget_invoke()
        for index, array in arrays:
            subgraph.write(index, array)
        subgraph.invoke()
        return {name: _copied(subgraph.read(index)) for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, dict[str, Any]]:
        """Each input's details, as `Interpreter.get_input_details` gives them, by the signature's names."""
        return {name: self._subgraph.details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, dict[str, Any]]:
        """Each output's details, as `Interpreter.get_output_details` gives them, by the signature's names."""
        return {name: self._subgraph.details(index) for name, index in self._outputs.items()}


class _Memory:
    """Hides an array from NumPy, which would otherwise make it the base of every view of a view."""

    def __init__(self, array: Array) -> None:
        self._array, self.__array_struct__ = array, array.__array_struct__


def _copied(array: Array) -> Any:
    return array.copy() if array.ndim else array[()]


def _open(path: str | os.PathLike[str] | None, content: bytes | bytearray | memoryview | None) -> ModelFile:
    if content and not path:
        return ModelFile.open(content if isinstance(content, bytes) else bytes(memoryview(content)))
    if content or not path:
        raise InvalidParameterError("give either model_path or model_content")
    try:
        return ModelFile.open(os.fsdecode(path))
    except Error as error:
        raise error.within(os.fsdecode(path)) from None
