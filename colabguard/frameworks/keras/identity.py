"""What makes two calls of fit() the same, in words that another process would choose too."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any

import keras

from colabguard.frameworks.keras import sizes
from colabguard.resume import aspects, released, signatures
from colabguard.resume.aspects import Aspect
from colabguard.sizing.names import kind_of
from colabguard.state.digests import fingerprint_code

_DATA = ("x", "y", "sample_weight", "validation_data")
_SETTINGS = ("epochs", "initial_epoch", "validation_split", "shuffle", "class_weight", "validation_freq")
_INCIDENTAL = {"name", "seed", "built", "stop_training", "stop_evaluating", "stop_predicting", "supports_jit"}


def of_model(model: Any, arguments: dict[str, Any], callbacks: list[Any]) -> Aspect:
    parts = [_describe(layer) for layer in model._flatten_layers()]
    parts += [_describe(each) for each in (*optimizers(model), *keras.tree.flatten(model.loss))]
    parts += [[type(callback).__name__ for callback in callbacks], [arguments.get(name) for name in _SETTINGS]]
    return Aspect(parts, lambda parts: signatures.digest(released.of_keras(parts)))


def of_data(arguments: dict[str, Any]) -> Aspect:
    return Aspect([part for name in _DATA for part in _contents(arguments.get(name))], released.of_keras)


def of_weights(model: Any, like: Any = 0) -> Any:
    """`like` is a digest to compare it with, perhaps of an earlier format."""
    weights = (variable.numpy() for variable in model.weights)  # one at a time, since each may be a copy
    return (
        released.of_keras(weights) if released.is_earlier(like) else aspects.digest(list(map(aspects.digest, weights)))
    )


def is_comparable(arguments: dict[str, Any]) -> bool:
    """False if the samples come from Python code, which may give others the next time."""
    data = arguments.get("x")
    return (
        sizes.is_pipeline(data) or signatures.is_a(data, "torch.utils.data", "DataLoader") or bool(sizes.samples(data))
    )


def optimizers(model: Any) -> list[Any]:
    """A model with a train_step of its own may have several."""
    held = (value for layer in model._flatten_layers() for value in vars(layer).values())
    return list({id(each): each for each in held if isinstance(each, keras.Optimizer)}.values())


def _contents(data: Any) -> Iterator[Any]:
    for each in keras.tree.flatten(data):
        if sizes.is_pipeline(each):
            from colabguard.frameworks.tensorflow import pipelines

            yield from pipelines.contents(each)
        elif isinstance(each, keras.utils.PyDataset):  # it changes itself between epochs
            yield type(each).__name__
        else:
            yield signatures.of(each)


def _describe(obj: Any) -> Any:
    if isinstance(obj, types.FunctionType):
        return obj.__name__, fingerprint_code(obj.__code__) if obj.__module__ == "__main__" else None
    if isinstance(obj, keras.Optimizer):
        rate: Any = getattr(obj, "_learning_rate", None)
        return type(obj).__name__, _settings(obj), _describe(rate.numpy().item() if hasattr(rate, "numpy") else rate)
    if not hasattr(obj, "__dict__"):
        return obj
    methods = [_describe(each) for each in vars(type(obj)).values() if getattr(each, "__module__", "") == "__main__"]
    shapes = [tuple(each.shape) for each in getattr(obj, "_trainable_variables", ())]
    return type(obj).__name__, _settings(obj), getattr(obj, "trainable", None), shapes, methods


def _settings(obj: Any) -> list[Any]:
    return [
        (name, getattr(value, "__name__", value))
        for name, value in sorted(vars(obj).items())
        if not (name.startswith("_") or name.endswith("_function") or name in _INCIDENTAL or kind_of(name))
        and (isinstance(value, bool | int | float | str | types.FunctionType) or _is_numbers(value))
    ]


def _is_numbers(value: Any) -> bool:
    return type(value) is tuple and all(isinstance(each, int | float) for each in value)
