"""A tf.data pipeline as stages that can be built again, with other inputs or sizes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.framework import dataset_options_pb2
from tensorflow.python.data.ops import dataset_ops, from_tensor_slices_op, shuffle_op
from tensorflow.python.data.util import structure

from colabguard.frameworks.tensorflow import shuffles, state
from colabguard.frameworks.tensorflow.traces import Trace
from colabguard.records import Kind

# A stage's class -> the method that makes it, and those of its arguments that the stage keeps as `_name`.
_METHODS = {
    "_BatchDataset": "batch batch_size drop_remainder",
    "_ParallelBatchDataset": "batch batch_size drop_remainder num_parallel_calls deterministic",
    "_PaddedBatchDataset": "padded_batch batch_size padded_shapes padding_values drop_remainder",
    "_MapDataset": "map map_func",
    "_ParallelMapDataset": "map map_func num_parallel_calls deterministic",
    "_FilterDataset": "filter predicate",
    "_PrefetchDataset": "prefetch buffer_size",
    "_RepeatDataset": "repeat count",
    "_TakeDataset": "take count",
    "_SkipDataset": "skip count",
    "CacheDataset": "cache filename",
    "_ShuffleDataset": "shuffle buffer_size seed seed2 reshuffle_each_iteration",
    "_TensorSliceDataset": "slices tensors structure",
    "_AssertCardinalityDataset": "assert_cardinality expected_cardinality",
    "_ConcatenateDataset": "concatenate",
    "_OptionsDataset": "with_options",
    "_ZipDataset": "zip",
}
_NUMBERS = {"batch_size", "drop_remainder", "num_parallel_calls", "buffer_size", "count", "seed", "seed2", "filename"}
_DETERMINISTIC = {"default": None, "true": True, "false": False}
_KEEP_BATCHES = {"map", "prefetch", "repeat", "cache", "shuffle", "concatenate", "with_options", "zip"}

WHOLE = "_colabguard_whole"  # on a stage that splits batches: the pipeline that makes them

Edit = tuple[Kind, int, int]  # what is lowered, from which value to which


class Recipe(NamedTuple):
    method: str
    inputs: tuple[Any, ...]
    arguments: dict[str, Any]


def is_known(stage: Any) -> bool:
    return type(stage).__name__ in _METHODS


def recipe(stage: Any) -> Recipe | None:
    """None for a kind of stage that only TensorFlow can take apart."""
    if not (entry := _METHODS.get(type(stage).__name__)):
        return None
    method, *names = entry.split()
    arguments = {name: _argument(name, getattr(stage, f"_{name}")) for name in names}
    if method == "with_options":
        arguments["options"] = stage._options_attr._to_proto().SerializeToString()
    elif shuffles.repeats(stage) and (drawn := shuffles.drawn(stage)):
        arguments["drawn"] = drawn
    elif method == "zip":
        arguments["layout"] = tf.nest.map_structure(lambda _: 0, stage._datasets)
    elif method == "slices" and any(tensor.dtype == tf.variant for tensor in stage._tensors):
        return None
    return Recipe(method, tuple(stage._inputs()), arguments)


def build(method: str, sources: tuple[Any, ...], arguments: dict[str, Any]) -> Any:
    if method == "slices":
        return _slices(**arguments)
    if method == "shuffle":
        return _shuffle(*sources, **arguments)
    if method == "assert_cardinality":
        return sources[0].apply(tf.data.experimental.assert_cardinality(**arguments))
    if method == "zip":
        return tf.data.Dataset.zip(tf.nest.pack_sequence_as(arguments["layout"], list(sources)))
    if method == "with_options":
        options = tf.data.Options()
        options._from_proto(dataset_options_pb2.Options.FromString(arguments["options"]))
        return sources[0].with_options(options)
    return getattr(sources[0], method)(*sources[1:], **arguments)


def walk(stage: Any) -> Iterator[Any]:
    yield stage
    for source in stage._inputs():
        yield from walk(source)


def batches(stage: Any) -> Iterator[Any]:
    """The last batching on each branch. An earlier one makes sequences or windows, and is not a knob."""
    if _batches(stage):
        yield stage
    elif not any(word in type(stage).__name__ for word in ("batch", "FlatMap", "Interleave", "Window")):
        for source in stage._inputs():
            yield from batches(source)


def sizes(dataset: Any) -> dict[Kind, int]:
    """The largest of each kind. AUTOTUNE is -1, and is left to TensorFlow."""
    found: dict[Kind, list[int]] = {"batch": [int(each._batch_size) for each in batches(dataset)]}
    for stage in walk(dataset):
        for kind, name in _other_sizes(stage):
            found.setdefault(kind, []).append(int(getattr(stage, f"_{name}")))
    return {kind: max(values) for kind, values in found.items() if values and max(values) > 0}


def counts_batches(dataset: Any) -> bool:
    """True if the pipeline takes or skips a number of batches."""
    after = (stage for stage in walk(dataset) if type(stage).__name__ in ("_TakeDataset", "_SkipDataset"))
    return any(next(batches(stage), None) is not None for stage in after)


def lowered(dataset: Any, edit: Edit) -> Any:
    """A new pipeline with the same samples. The stages that it can share are shared."""
    kind, old, new = edit
    if kind != "batch":
        return _with_fewer(dataset, edit)
    if sizes(dataset).get("batch") != old:
        return dataset
    if (rebuilt := _with_batch(dataset, old, new)) is not None:
        return rebuilt
    # What follows the batching depends on its size, so the batches are made as written and split afterwards.
    whole = all(bool(stage._drop_remainder) for stage in batches(dataset))
    written = _twin(dataset)
    split = written.unbatch().batch(new, drop_remainder=whole)
    vars(split)[WHOLE] = written
    count = int(dataset.cardinality())
    return split.apply(tf.data.experimental.assert_cardinality(count * old // new)) if whole and count > 0 else split


def become(dataset: Any, other: Any) -> None:
    """Change a pipeline in place. Those built on it keep what they were built on, as their native halves do."""
    before = _twin(dataset)
    for stage in state.instances(tf.data.Dataset):
        for name in ("_input_dataset", "_input_datasets", "_datasets", "_dataset_to_concatenate"):
            if any(each is dataset for each in tf.nest.flatten(vars(stage).get(name))):
                vars(stage)[name] = tf.nest.map_structure(lambda x: before if x is dataset else x, vars(stage)[name])
    dataset.__class__ = type(other)
    dataset.__dict__ = {**vars(other), **extras(before)}


def extras(dataset: Any) -> dict[str, Any]:
    """What others have put on it, such as class_names."""
    return {name: value for name, value in vars(dataset).items() if not name.startswith("_")}


def _twin(stage: Any) -> Any:
    twin = object.__new__(type(stage))
    vars(twin).update(vars(stage))
    return twin


def _argument(name: str, value: Any) -> Any:
    if name in ("map_func", "predicate"):
        return Trace.of(value)
    if name == "deterministic":
        return _DETERMINISTIC[value]
    if name == "padded_shapes":
        return tf.nest.map_structure(_shape, value)
    if name == "tensors":
        return tuple(value)
    if name in _NUMBERS:
        return value.numpy() if value.dtype == tf.string else value.numpy().item()
    return value


def _shape(dimensions: Any) -> Any:
    return tf.TensorShape([None if each < 0 else each for each in dimensions.numpy().tolist()])


def _slices(tensors: tuple[Any, ...], **layout: Any) -> Any:
    stage = object.__new__(from_tensor_slices_op._TensorSliceDataset)
    vars(stage).update(_tensors=list(tensors), _structure=layout["structure"], _name=None)
    shapes = structure.get_flat_tensor_shapes(stage._structure)
    dataset_ops.DatasetSource.__init__(stage, tf.raw_ops.TensorSliceDataset(components=tensors, output_shapes=shapes))
    return stage


def _shuffle(source: Any, reshuffle_each_iteration: bool, drawn: int = 0, **numbers: int) -> Any:
    """shuffle() would draw new seeds."""
    stage = object.__new__(shuffle_op._ShuffleDataset)
    tensors = {name: tf.constant(value, tf.int64) for name, value in numbers.items()}
    vars(stage).update({f"_{name}": tensor for name, tensor in tensors.items()})
    vars(stage).update(_input_dataset=source, _reshuffle_each_iteration=reshuffle_each_iteration, _name=None)
    variant = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=source._variant_tensor,
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        reshuffle_each_iteration=reshuffle_each_iteration,
        **tensors,
        **stage._common_args,
    )
    dataset_ops.UnaryUnchangedStructureDataset.__init__(stage, source, variant)
    if drawn:
        shuffles.put_drawn(stage, drawn)
    return stage


def has_secret_order(stage: Any) -> bool:
    """A fixed shuffle with no seed: building it again would mix up the parts that take() and skip() made of it."""
    fixed = isinstance(stage, shuffle_op._ShuffleDataset) and stage._reshuffle_each_iteration is False
    return fixed and not (int(stage._seed) or int(stage._seed2))


def _batches(stage: Any) -> bool:
    return "batch_size" in _METHODS.get(type(stage).__name__, "")


def _other_sizes(stage: Any) -> Iterator[tuple[Kind, str]]:
    entry = _METHODS.get(type(stage).__name__, "")
    if "num_parallel_calls" in entry:
        yield "workers", "num_parallel_calls"
    if entry.startswith("prefetch"):
        yield "prefetch", "buffer_size"


def _with_batch(stage: Any, old: int, new: int) -> Any:
    if (made := recipe(stage)) is None:
        return None
    method, sources, arguments = made
    if _batches(stage):
        return build(method, sources, {**arguments, "batch_size": new}) if arguments["batch_size"] == old else None
    if method not in _KEEP_BATCHES or arguments.get("filename") or has_secret_order(stage):
        return None
    rebuilt = tuple(_with_batch(source, old, new) for source in sources)
    if any(each is None for each in rebuilt):
        return None
    if method == "map" and rebuilt[0].element_spec != sources[0].element_spec:  # it was traced for the old size
        return None
    return build(method, rebuilt, arguments)


def _with_fewer(stage: Any, edit: Edit) -> Any:
    if (made := recipe(stage)) is None or has_secret_order(stage):
        return stage
    kind, _, new = edit
    names = [name for each, name in _other_sizes(stage) if each == kind and made.arguments[name] > max(new, 1)]
    sources = tuple(_with_fewer(source, edit) for source in made.inputs)
    if not names and all(one is other for one, other in zip(sources, made.inputs, strict=True)):
        return stage
    return build(made.method, sources, {**made.arguments, **dict.fromkeys(names, max(new, 1))})
