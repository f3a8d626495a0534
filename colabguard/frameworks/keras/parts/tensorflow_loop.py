"""The loop over the parts on TensorFlow, whose own recomputation cannot be put inside a compiled loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record


def stacked(part: Callable[..., Any], count: Any, sources: list[Any], dtypes: list[Any], tables: set[int]) -> list[Any]:
    wanted = [at for at, each in enumerate(sources) if each.dtype.is_floating and record.should_record_backprop([each])]

    def loop(body: Callable[[Any, list[Any]], list[Any]], start: list[Any]) -> list[Any]:
        """One part at a time, or the memory of several would be needed."""
        step = lambda number, *state: (number + 1, *body(number, list(state)))  # noqa: E731
        return list(tf.while_loop(lambda number, *_: number < count, step, (0, *start), parallel_iterations=1)[1:])

    def merged(watched: Sequence[Any]) -> list[Any]:
        given = dict(zip(wanted, watched, strict=True))
        return [given.get(at, each) for at, each in enumerate(sources)]

    @tf.custom_gradient
    def run(*watched: Any) -> tuple[list[Any], Callable[..., Any]]:
        def write(number: Any, arrays: list[Any]) -> list[Any]:
            return [
                array.write(number, each) for array, each in zip(arrays, part(number, merged(watched)), strict=True)
            ]

        with record.stop_recording():
            stacks = [each.stack() for each in loop(write, [tf.TensorArray(dtype, count) for dtype in dtypes])]

        def backward(*upstream: Any, variables: Sequence[Any] | None = None) -> Any:
            """`variables` are TensorFlow's own, which Keras does not know of."""
            targets = [*watched, *(variables or ())]
            flowing = {at: each for at, each in enumerate(upstream) if each is not None and each.dtype.is_floating}
            flowing = {at: tf.convert_to_tensor(each) for at, each in flowing.items()}
            sums = [_Sum(each, at < len(wanted) and wanted[at] in tables) for at, each in enumerate(targets)]

            def add(number: Any, states: list[Any]) -> list[Any]:
                with tf.GradientTape() as tape:
                    tape.watch(targets)
                    results = part(number, merged(watched))
                found = tape.gradient([results[at] for at in flowing], targets, [g[number] for g in flowing.values()])
                return [each.plus(state, new, number) for each, state, new in zip(sums, states, found, strict=True)]

            states = loop(add, [each.start(count) for each in sums])
            gradients = [each.result(state) for each, state in zip(sums, states, strict=True)]
            return gradients if variables is None else (gradients[: len(watched)], gradients[len(watched) :])

        return stacks, backward

    return list(run(*(sources[at] for at in wanted)))


class _Sum:
    """One gradient, added up over the parts in a state that the loop carries. A sparse one keeps every row."""

    def __init__(self, target: Any, sparse: bool) -> None:
        self._target, self._sparse, self._reached = target, sparse, False

    def start(self, count: Any) -> Any:
        if self._sparse:
            return tf.TensorArray(self._target.dtype, count), tf.TensorArray(tf.int64, count)
        return tf.zeros_like(self._target)

    def plus(self, state: Any, gradient: Any, number: Any) -> Any:
        self._reached = gradient is not None
        if self._sparse:
            if not isinstance(gradient, tf.IndexedSlices):  # the loss leaves out an output that the check had
                rows = tf.zeros_like(self._target[:1]) if gradient is None else gradient
                gradient = tf.IndexedSlices(rows, tf.range(len(rows)))
            return state[0].write(number, gradient.values), state[1].write(number, tf.cast(gradient.indices, tf.int64))
        return state if gradient is None else tf.ensure_shape(state + tf.convert_to_tensor(gradient), state.shape)

    def result(self, state: Any) -> Any:
        if not (self._reached and self._sparse):
            return state if self._reached else None
        values = tf.reshape(state[0].stack(), (-1, *self._target.shape[1:]))
        return tf.IndexedSlices(values, tf.reshape(state[1].stack(), (-1,)), tf.shape(self._target, tf.int64))
