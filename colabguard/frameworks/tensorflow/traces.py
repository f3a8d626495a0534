"""The function of a tf.data stage, as it was traced.

Tracing the Python again would not do: the variables that it read may hold something else by now.
"""

from __future__ import annotations

import hashlib
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDefLibrary
from tensorflow.python.data.util import structure
from tensorflow.python.ops.lookup_ops import LookupInterface
from tensorflow.python.saved_model.function_deserialization import load_function_def_library

from colabguard.frameworks.tensorflow import state
from colabguard.state.adapters import Unmovable

_CALLS_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


class Trace:
    """Stands in for the Python function when a stage is built again."""

    __name__ = "trace"
    autograph_info__ = None  # marks what AutoGraph need not convert

    def __init__(self, function: Any, captured: tuple[Any, ...], specs: tuple[Any, Any], digest: str = "") -> None:
        """`captured` holds tensors, and for a resource either its handle or the variable or table that owns it."""
        self.function, self.captured, self.specs, self._digest = function, captured, specs, digest

    @classmethod
    def of(cls, wrapper: Any) -> Trace:
        if isinstance(wrapper._func, cls):
            return wrapper._func
        specs = wrapper._input_structure, wrapper.output_structure
        return cls(wrapper.function, tuple(wrapper.function.captured_inputs), specs)

    def __call__(self, *arguments: Any) -> Any:
        takes, gives = self.specs
        flat = structure.to_tensor_list(takes, arguments if type(takes) is tuple else arguments[0])
        function = self.function
        stateful = function.function_def.signature.is_stateful
        outputs = (tf.raw_ops.StatefulPartitionedCall if stateful else tf.raw_ops.PartitionedCall)(
            args=[*flat, *map(_handle, self.captured)], Tout=[each.dtype for each in function.outputs], f=function
        )
        return structure.from_tensor_list(gives, outputs)

    def __reduce__(self) -> Any:
        library = self._library()
        refuse_python(library)
        name = self.function.function_def.signature.name
        owners = tuple(map(self._owner, self.captured))
        return _load, (library.SerializeToString(), name, owners, self.specs, self.digest())

    def digest(self) -> str:
        """Of its operations and constants, without the names and seeds that differ from one process to the next."""
        if not self._digest:
            nodes = [node for function in self._library().function for node in function.node_def]
            parts = sorted(node.op.encode() + constant(node) for node in nodes)
            self._digest = hashlib.sha256(b"".join(parts)).hexdigest()
        return self._digest

    def _library(self) -> Any:
        library = self.function.graph.as_graph_def().library
        own = self.function.function_def
        if all(each.signature.name != own.signature.name for each in library.function):
            library.function.append(own)
        return library

    def _owner(self, captured: Any) -> Any:
        if not isinstance(captured, tf.Tensor) or captured.dtype != tf.resource:
            return captured
        for find in (
            lambda: self.function.variables,
            lambda: state.instances(LookupInterface),
            lambda: state.instances(tf.Variable),
        ):
            for owner in find():
                if any(vars(owner).get(name) is captured for name in ("_handle", "_resource_handle_value")):
                    return owner
        raise Unmovable("a tf.data pipeline that uses a TensorFlow resource")


def refuse_python(library: Any) -> None:
    if any(node.op in _CALLS_PYTHON for function in library.function for node in function.node_def):
        raise Unmovable("a tf.data pipeline that calls Python (from_generator or py_function)")


def constant(node: Any) -> bytes:
    return node.attr["value"].SerializeToString(deterministic=True) if node.op == "Const" else b""


def _handle(captured: Any) -> Any:
    if isinstance(captured, tf.Variable):
        return captured.handle
    return captured.resource_handle if isinstance(captured, LookupInterface) else captured


def _load(library: bytes, name: str, captured: tuple[Any, ...], specs: Any, digest: str) -> Trace:
    return Trace(load_function_def_library(FunctionDefLibrary.FromString(library))[name], captured, specs, digest)
