"""How far a seeded shuffle has got in its series of orders. Each pass over the pipeline takes the next one.

TensorFlow shows that count only in the saved state of an iterator, and takes it back when such a state is restored.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import tensor_pb2
from tensorflow.python.data.ops import iterator_ops, shuffle_op

from colabguard.frameworks.tensorflow import context, state
from colabguard.state.adapters import Adapters, Setting
from colabguard.system import faults

_FIELD = b"epoch_num_random_samples"
_PER_PASS = 2  # each iterator draws two seeds, and so does the one that we ask


def adapt(adapters: Adapters) -> None:
    adapters.settings["tensorflow:shuffles"] = Setting("tensorflow", _all_drawn, _put_all_drawn, True, moves=False)


def repeats(stage: Any) -> bool:
    """True for a shuffle that would give its first order again if it were built anew."""
    is_shuffle = isinstance(stage, shuffle_op._ShuffleDataset) and stage._reshuffle_each_iteration is not False
    return is_shuffle and bool(int(stage._seed) or int(stage._seed2))


def drawn(stage: Any) -> int:
    with faults.tolerated("reading how far a shuffle has got"):
        return _recount(stage, lambda count: count)
    return 0


def put_drawn(stage: Any, count: int) -> None:
    _recount(stage, lambda _: count)


def _alive() -> list[tuple[str, Any]]:
    """The seeded shuffles of this process, each with what tells it from the others in any process."""
    stages = filter(repeats, state.instances(shuffle_op._ShuffleDataset) if context.has_started() else ())
    return [(f"{int(each._seed)} {int(each._seed2)} {int(each.cardinality())}", each) for each in stages]


def _all_drawn() -> dict[str, int]:
    counts = {(name, drawn(stage)) for name, stage in _alive()}
    return {name: count for name, count in counts if sum(other == name for other, _ in counts) == 1}


def _put_all_drawn(counts: dict[str, int]) -> None:
    for name, stage in _alive() if counts else ():
        if name in counts:
            put_drawn(stage, counts[name])


def _recount(stage: Any, wanted: Callable[[int], int]) -> int:
    options = tf.data.Options()  # so that nothing is read ahead
    options.autotune.enabled = options.experimental_warm_start = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    with tf.device("CPU"):
        iterator = iterator_ops.OwnedIterator(stage.with_options(options))  # past our own hook on iter()
        handle = iterator._iterator_resource
        parts = tf.unstack(tf.raw_ops.SerializeIterator(resource_handle=handle, external_state_policy=1))
        for number, part in enumerate(parts):
            if _FIELD in (encoded := _proto(part).tensor_content):
                parts[number], count = _edited(encoded, wanted)
                tf.raw_ops.DeserializeIterator(resource_handle=handle, serialized=tf.stack(parts))
                return count
    raise LookupError(_FIELD)


def _edited(encoded: bytes, wanted: Callable[[int], int]) -> tuple[Any, int]:
    """One part of the state, whose values are compressed whole numbers, with another count."""
    after_length = next(at for at, byte in enumerate(encoded, 1) if byte < 0x80)
    data = tensor_pb2.VariantTensorDataProto.FromString(encoded[after_length:])
    names = data.metadata.split(b"@@")[1:]
    packed = tf.io.parse_tensor(data.tensors[0].SerializeToString(), tf.variant)
    values = tf.raw_ops.UncompressElement(
        compressed=packed, output_types=[tf.int64] * len(names), output_shapes=[()] * len(names)
    )
    count = wanted(int(values[names.index(_FIELD)]) - _PER_PASS)
    values[names.index(_FIELD)] = tf.constant(count, tf.int64)
    data.tensors[0].CopyFrom(_proto(tf.raw_ops.CompressElement(components=values)))
    whole = tensor_pb2.TensorProto(dtype=tf.variant.as_datatype_enum, variant_val=[data])
    return tf.io.parse_tensor(whole.SerializeToString(), tf.variant), count


def _proto(tensor: Any) -> Any:
    return tensor_pb2.TensorProto.FromString(tf.io.serialize_tensor(tensor).numpy())
