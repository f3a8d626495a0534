"""Cutting a call's batch into parts, and joining what they give.

A compiled loop needs parts of one size, so the last is filled up with samples whose results are then left out.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from colabguard.frameworks.keras.parts import backends
from colabguard.frameworks.keras.parts.check import Findings
from colabguard.frameworks.keras.parts.forward import Forward, Nest, context

_SEED_STRIDE = 1_000_003  # between the seeds of two parts


def size_of_parts(samples: Any, most: int) -> Any:
    """The size that takes as few parts as `most` does, and needs the least filling."""
    return -(-samples // -(-samples // most))


def in_parts(forward: Forward, inputs: Sequence[Any], most: int, found: Findings) -> Any:
    """Return what the call would, and leave its losses and updates where it would."""
    samples = ops.shape(inputs[0])[0]
    size = size_of_parts(samples, most)
    count = -(-samples // size)
    # A total must not count the filling. So that is all one sample, whose share a further part of it measures.
    # BatchNorm is better served by different samples.
    corrects = bool(found.summed) and not found.normalises
    values = _values(forward, found)
    nests: list[Nest] = []

    def part(number: Any, sources: Sequence[Any]) -> list[Any]:
        rows = number * size + ops.arange(size, dtype="int32")
        rows = ops.where(rows < samples, rows, 0 if corrects else rows - samples)
        own = dict(zip(values, sources[len(inputs) :], strict=True))
        for seed in found.seeds:
            own[id(seed)] = own[id(seed)] + ops.cast(ops.stack([number * _SEED_STRIDE, number * 0]), seed.dtype)
        result = forward([ops.take(each, rows, axis=0) for each in sources[: len(inputs)]], own)
        nests[:] = [result.nest]
        after = own | result.updates
        growth = [ops.cast(after[id(each)] - own[id(each)], "float32") for each in found.counters]
        return [*result.outputs, *result.losses, *map(ops.stop_gradient, growth), *(after[id(s)] for s in found.seeds)]

    dtypes = [*found.dtypes, *found.losses, *["float32"] * len(found.counters), *(each.dtype for each in found.seeds)]
    tables = {at for at, key in enumerate(values, len(inputs)) if key in found.tables}
    stacks = iter(backends.stacked(part, count + corrects, [*inputs, *values.values()], dtypes, tables))
    outputs = [_joined(next(stacks), samples) for _ in nests[0].slots]

    weights = ops.ones((count,), "float32")
    if corrects:
        filling = ops.cast(count * size - samples, "float32") / ops.cast(size, "float32")
        weights = ops.concatenate([weights, ops.reshape(-filling, (1,))])
    totals = [_total(next(stacks), weights if summed else weights / ops.sum(weights)) for summed in found.summed]
    forward.layer._clear_losses()
    for total, dtype in zip(totals, found.losses, strict=False):
        forward.layer.add_loss(ops.cast(total, dtype))
    for variable, total in zip(found.counters, totals[len(found.losses) :], strict=True):
        growth = total if keras.backend.is_float_dtype(variable.dtype) else ops.round(total)
        variable.assign(values[id(variable)] + ops.cast(growth, variable.dtype))
    for seed in found.seeds:  # the first part drew what the whole batch would have
        seed.assign(next(stacks)[0])
    return nests[0].filled(outputs)


def _values(forward: Forward, found: Findings) -> dict[int, Any]:
    """The variables as they are now. The step may change them before its backward pass, as a GAN's does."""
    changing = {id(each) for each in (*found.counters, *found.seeds)}
    with context(autocast_scope=None):
        values = {id(each): backends.read(each) for each in (*forward.layer.variables, *found.counters, *found.seeds)}
    return {key: ops.copy(value) if key in changing else value for key, value in values.items()}


def _joined(stack: Any, samples: Any) -> Any:
    count, size, *rest = ops.shape(stack)
    return ops.reshape(stack, (count * size, *rest))[:samples]


def _total(stack: Any, weights: Any) -> Any:
    return ops.sum(ops.cast(stack, "float32") * ops.reshape(weights, (-1, *[1] * (len(stack.shape) - 1))), axis=0)
