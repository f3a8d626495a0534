"""Does a call give the same in parts? A few made-up samples tell, since a compiled step has no real ones yet."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras.src import backend

from colabguard.frameworks.keras import memory
from colabguard.frameworks.keras.parts import backends
from colabguard.frameworks.keras.parts.forward import Forward, Result, learning_norms
from colabguard.system import faults

_SIDE, _LENGTH = 64, 16  # of a picture and of a sequence whose size varies
_SINGLE, _HALF = 2e-3, 5e-2  # of the largest value: a GPU multiplies single precision with ten bits
_TEXTS = ("a", "a b c", "c b")


class Unsplittable(Exception):
    """Its text completes "because"."""


@dataclass(frozen=True)
class Findings:
    dtypes: list[Any]  # of the outputs
    losses: list[Any]  # the dtypes of those that it adds
    counters: list[Any]  # the variables that it updates, but for seeds
    summed: list[bool]  # for each loss and each counter's growth: is it a sum over the samples, and not a mean?
    seeds: list[Any]  # those that it draws from
    tables: set[int]  # the ids of the variables whose gradient is sparse, with rows for each sample
    noisy: bool
    normalises: bool
    on_card: bool
    sample_bytes: tuple[int, int]  # of a sample's inputs and outputs, at least


def check(forward: Forward, inputs: Sequence[Any], part: int, values: dict[int, Any]) -> Findings:
    """Raises Unsplittable. `values` stand in for the variables, where the step has taken theirs."""
    if any(not each.shape or each.shape[0] != inputs[0].shape[0] or not backends.is_dense(each) for each in inputs):
        raise Unsplittable("it takes a tensor that cannot be cut into samples")
    layers = forward.layer._flatten_layers()
    if any(isinstance(each, keras.layers.TorchModuleWrapper) and list(each.module.buffers()) for each in layers):
        raise Unsplittable("it holds a PyTorch module with state of its own")
    try:
        with backends.eagerly():
            if not all(each.built for each in layers):  # from the true shapes, which the layers keep
                specs = [keras.KerasTensor(tuple(each.shape), each.dtype) for each in inputs]
                backend.compute_output_spec(forward.plain, specs)
            return _compare(forward, inputs, min(max(part // 2, 1), 2), values)
    except Unsplittable:
        raise
    except Exception as error:  # the user's layers, on samples that may be beyond them
        faults.record("trying a Keras model on part of a batch", error)
        raise Unsplittable("it fails on a few made-up samples") from None


def _compare(forward: Forward, inputs: Sequence[Any], count: int, values: dict[int, Any]) -> Findings:
    groups = [[_made_up(each, count, kind) for each in inputs] for kind in range(3)]
    drew: set[bool] = set()

    def run(*kinds: int) -> Result:
        rows = zip(inputs, *(groups[kind] for kind in kinds), strict=True)
        tensors = [keras.ops.convert_to_tensor(np.concatenate(row), like.dtype) for like, *row in rows]
        with backends.noise_put_back(drew):
            return forward(tensors, values)

    real = run(0)
    if any(not backends.is_dense(each) or tuple(each.shape[:1]) != (count,) for each in real.outputs):
        raise Unsplittable("it returns something that has no row for each sample")
    seeds = [each for each in forward.seeds() if id(each) in real.updates]
    counters = [each for each in forward.variables() if id(each) in real.updates.keys() - set(map(id, seeds))]
    if len(seeds) + len(counters) < len(real.updates) or any(each.trainable for each in counters):
        raise Unsplittable("its call changes weights, or variables outside it")

    noisy = bool(seeds) or any(drew)
    halved = any(each.compute_dtype in ("float16", "bfloat16") for each in forward.layer._flatten_layers())
    tolerance = _HALF if halved else _SINGLE
    with _frozen(norms := learning_norms(forward.layer)):
        first, second, both, other = run(0), run(1), run(0, 1), run(0, 2)
    for one, two, whole, beside in zip(first.outputs, second.outputs, both.outputs, other.outputs, strict=True):
        one, two, whole, beside = map(_array, (one, two, whole, beside))
        alike = one.shape == two.shape == whole[count:].shape and _close(whole[:count], beside[:count], tolerance)
        if not alike or not (noisy or _close(whole, np.concatenate([one, two]), tolerance)):
            raise Unsplittable("its result for one sample depends on the others, or on noise that cannot be repeated")

    def totals(result: Result) -> list[Any]:
        before = [_array(values.get(id(each), each)) for each in counters]
        after = [_array(result.updates.get(id(each), old)) for each, old in zip(counters, before, strict=True)]
        return [*map(_array, result.losses), *(new - old for new, old in zip(after, before, strict=True))]

    summed = []
    for one, two, whole in zip(totals(first), totals(second), totals(both), strict=True):
        summed.append(bool(np.abs(whole - one - two).sum() < np.abs(whole - (one + two) / 2).sum()))
        if not (noisy or _close(whole, (one + two) / (1 if summed[-1] else 2), tolerance)):
            raise Unsplittable("it adds a loss, or keeps a total, that is neither a sum nor a mean over the samples")
    statistics = {id(each) for norm in norms for each in norm.non_trainable_weights}
    return Findings(
        [each.dtype for each in real.outputs],
        [each.dtype for each in real.losses],
        counters,
        summed,
        seeds,
        _tables(forward.layer, lambda: run(0).outputs, lambda: run(0, 1).outputs),
        noisy,
        not statistics.isdisjoint(real.updates),
        any(map(memory.is_on_card, real.outputs)),
        (sum(each.nbytes for each in groups[0]) // count, sum(map(_bytes, real.outputs)) // count),
    )


def _tables(layer: Any, few: Callable[[], Any], more: Callable[[], Any]) -> set[int]:
    """Keras's optimizers square each row of such a gradient by itself, so adding the rows up would change the step."""
    embeddings = (each for each in layer._flatten_layers() if isinstance(each, keras.layers.Embedding))
    weights = [weight for each in embeddings for weight in each.trainable_weights]
    rows = zip(weights, backends.sparse_rows(few, weights), backends.sparse_rows(more, weights), strict=True)
    return {id(weight) for weight, fewer, many in rows if fewer < many}


@contextlib.contextmanager
def _frozen(norms: list[Any]) -> Iterator[None]:
    """BatchNorm is known to mix samples, and would hide any other layer that does."""
    for each in norms:
        each._trainable = False
    try:
        yield
    finally:
        for each in norms:
            each._trainable = True


def _made_up(like: Any, count: int, kind: int) -> Any:
    """Whole numbers may be tokens or masks, so they are 0 and 1, with the zeros last as padding is."""
    dtype = keras.backend.standardize_dtype(like.dtype)
    shape = (count, *(side or (_SIDE if len(like.shape) > 3 else _LENGTH) for side in like.shape[1:]))
    if dtype == "string":
        return np.full(shape, _TEXTS[kind])
    if keras.backend.is_float_dtype(dtype):
        return np.random.default_rng(kind).random(shape, "float32") * (1 + kind)
    ones = np.full(shape, kind < 2, dtype)
    if kind == 1:
        ones.reshape(count, -1)[:, (ones[0].size + 1) // 2 :] = 0
    return ones


def _array(tensor: Any) -> Any:
    array = np.asarray(tensor if isinstance(tensor, np.ndarray) else keras.ops.convert_to_numpy(tensor))
    return array if array.dtype.kind in "OSU" else array.astype("float64")


def _bytes(tensor: Any) -> int:
    return int(np.asarray(keras.ops.convert_to_numpy(tensor)).nbytes)


def _close(one: Any, other: Any, tolerance: float) -> bool:
    if one.shape != other.shape or one.dtype.kind != "f":
        return np.array_equal(one, other)
    scale = np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=tolerance * scale + 1e-7, equal_nan=True)
