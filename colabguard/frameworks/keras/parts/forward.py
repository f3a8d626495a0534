"""A layer's call as a function of its tensors and its variables' values, which can be repeated and leaves no trace."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras.src.backend.common import global_state, tensor_attributes
from keras.src.random.seed_generator import SeedGenerator

from colabguard.probe.trampoline import trampoline

_TAGS = ("_keras_mask", "_keras_logits")  # tensors that ride on a tensor, and that losses read
_CONTEXT = ("current_call_ctx", "autocast_scope")  # Keras keeps `training` and the precision of a call there


@dataclass(frozen=True)
class Nest:
    """Arguments or results, with their tensors taken out."""

    layout: Any
    plain: list[Any]  # its leaves, with None for each tensor
    slots: list[tuple[int, str]]  # for each tensor, its leaf and its tag, if it rides on that leaf

    @classmethod
    def of(cls, nest: Any) -> tuple[Nest, list[Any]]:
        leaves, found = keras.tree.flatten(nest), {}
        for position, leaf in enumerate(leaves):
            if keras.ops.is_tensor(leaf):
                found[position, ""], leaves[position] = leaf, None
                tags = {(position, tag): tensor_attributes.get_tensor_attr(leaf, tag) for tag in _TAGS}
                found |= {slot: each for slot, each in tags.items() if each is not None}
        return cls(keras.tree.map_structure(lambda _: 0, nest), leaves, list(found)), list(found.values())

    def filled(self, tensors: Sequence[Any]) -> Any:
        leaves = list(self.plain)
        for (position, tag), tensor in zip(self.slots, tensors, strict=True):
            if tag:
                tensor_attributes.set_tensor_attr(leaves[position], tag, tensor)
            else:
                leaves[position] = tensor
        return keras.tree.pack_sequence_as(self.layout, leaves)


@dataclass(frozen=True)
class Result:
    nest: Nest
    outputs: list[Any]
    losses: list[Any]  # from add_loss()
    updates: dict[int, Any]  # by the id of a variable


class Forward:
    """Make it inside the call, whose context it notes. The backward pass runs outside, perhaps on another thread."""

    def __init__(self, layer: Any, call: Callable[..., Any], arguments: Nest) -> None:
        self.layer, self._call, self._arguments = layer, call, arguments
        self._context = {name: copy.copy(global_state.get_global_attribute(name)) for name in _CONTEXT}

    def __call__(self, inputs: Sequence[Any], values: dict[int, Any]) -> Result:
        scope = keras.StatelessScope(collect_losses=True)
        scope.state_mapping.update(values)
        with scope:
            nest, outputs = Nest.of(self.plain(inputs))
        updates = {key: each for key, each in scope.state_mapping.items() if each is not values.get(key)}
        return Result(nest, outputs, scope.losses, updates)

    def plain(self, inputs: Sequence[Any]) -> Any:
        args, kwargs = self._arguments.filled(inputs)
        with context(**{name: copy.copy(value) for name, value in self._context.items()}):
            return trampoline(self._call, *args, **kwargs)

    def seeds(self) -> list[Any]:
        """The variables that its noise comes from."""
        generators: list[SeedGenerator] = [global_state.get_global_attribute("global_seed_generator")]
        generators += [each for layer in self.layer._flatten_layers() for each in layer._seed_generators]
        return [each.state for each in generators if each]

    def variables(self) -> list[Any]:
        found = (*self.layer.variables, *self.layer.metrics_variables, *self.seeds())
        return list({id(each): each for each in found}.values())


@contextlib.contextmanager
def context(**values: Any) -> Iterator[None]:
    """Set some of Keras's state of this thread, for a while."""
    outer = {name: global_state.get_global_attribute(name) for name in values}
    try:
        for name, value in values.items():
            global_state.set_global_attribute(name, value)
        yield
    finally:
        for name, value in outer.items():
            global_state.set_global_attribute(name, value)


def learning_norms(layer: Any) -> list[Any]:
    """The BatchNorm layers in it that take their statistics from the batch, when they train."""
    norms = (each for each in layer._flatten_layers() if isinstance(each, keras.layers.BatchNormalization))
    return [each for each in norms if each.trainable]
