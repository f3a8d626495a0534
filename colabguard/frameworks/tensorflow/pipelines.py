"""How tf.data pipelines move between processes: stage by stage where we know the stage, else as TensorFlow's graph."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import options

from colabguard.frameworks.tensorflow import context, shuffles, stages, state, traces
from colabguard.state.adapters import FROZEN, Adapters, Patcher, Unmovable
from colabguard.state.pickling import Lost
from colabguard.system import faults

LARGEST_GRAPH = 256 * 2**20  # a graph holds its data, which is then copied several times over
_EDITS = "_colabguard_edits"
_DIGEST = "_colabguard_digest"
_SHUFFLES = "_colabguard_shuffles"  # on a pipeline from a graph: stages that share the counts of the shuffles in it
_FRESH_RESOURCES = {"CacheDatasetV2": "DummyMemoryCache", "ShuffleDatasetV3": "DummySeedGenerator"}
_NOT_DATA = {"_batch_size", "_buffer_size", "_num_parallel_calls", "_seed", "_seed2", "_expected_cardinality"}


def adapt(adapters: Adapters) -> None:
    adapters.reducers[tf.data.Dataset] = _reduce
    adapters.patchers[tf.data.Dataset] = Patcher(_capture, _patch, shallow=True)
    adapters.patchers[traces.Trace] = FROZEN


def lower_in_place(dataset: Any, edit: stages.Edit) -> None:
    """The edit goes back to the kernel, which makes it again on its own pipeline."""
    edits = vars(dataset).get(_EDITS, ())
    if (smaller := stages.lowered(dataset, edit)) is not dataset:
        stages.become(dataset, smaller)
    vars(dataset)[_EDITS] = (*edits, edit)


def contents(stage: Any) -> Iterator[Any]:
    """What decides a pipeline's samples, as far as it can be seen, without the sizes that a retry may lower."""
    attributes = vars(stage)
    if "file_paths" in attributes:  # Keras lists them in a new order each time
        yield sorted(map(str, stage.file_paths))
    elif stages.WHOLE in attributes:
        yield from contents(attributes[stages.WHOLE])
    else:
        for name, value in attributes.items():
            if hasattr(value, "_func"):
                trace = traces.Trace.of(value)
                yield trace.digest()
                value = trace.captured
            for each in () if name in _NOT_DATA else value if isinstance(value, list | tuple) else [value]:
                if isinstance(each, tf.Tensor) and each.dtype not in (tf.variant, tf.resource):
                    yield each._numpy()
        if _DIGEST in attributes:
            yield attributes[_DIGEST]
        for source in stage._inputs():
            yield from contents(source)


def _capture(dataset: Any) -> tuple[Any, ...]:
    return vars(dataset).get(_EDITS, ()), tuple(stages.extras(dataset).items()), *_drawn(dataset)


def _patch(dataset: Any, captured: tuple[Any, ...]) -> None:
    edits, extras, *drawn = captured
    for edit in edits:
        if edit not in vars(dataset).get(_EDITS, ()):
            lower_in_place(dataset, edit)
    vars(dataset).update(extras)
    _put_drawn(dataset, drawn)


def _shuffles(dataset: Any) -> dict[tuple[int, int, int], Any]:
    """Its seeded shuffles, each by its seeds and by how many before it have the same."""
    within = (each for stage in stages.walk(dataset) for each in (stage, *vars(stage).get(_SHUFFLES, ())))
    found: dict[tuple[int, int, int], Any] = {}
    for stage in {id(each): each for each in within if shuffles.repeats(each)}.values():
        seeds = int(stage._seed), int(stage._seed2)
        found[(*seeds, sum(key[:2] == seeds for key in found))] = stage
    return found


def _drawn(dataset: Any) -> tuple[Any, ...]:
    return tuple((key, count) for key, stage in _shuffles(dataset).items() if (count := shuffles.drawn(stage)))


def _put_drawn(dataset: Any, drawn: Iterable[Any]) -> None:
    counts = dict(drawn)
    for key, stage in _shuffles(dataset).items():
        with faults.tolerated("setting how far a shuffle has got"):
            shuffles.put_drawn(stage, counts.get(key, 0))


def _reduce(dataset: Any) -> Any:
    if any(map(stages.has_secret_order, stages.walk(dataset))):
        raise Unmovable("a tf.data pipeline with shuffle(reshuffle_each_iteration=False) and no seed")
    extras = stages.extras(dataset) or None
    if (recipe := stages.recipe(dataset)) is None:
        return _from_graph, (_graph(dataset), dataset.element_spec, context.startup(), *_drawn(dataset)), extras
    return _build, tuple(recipe), extras


def _build(method: str, sources: tuple[Any, ...], arguments: dict[str, Any]) -> Any:
    lost = next((each for each in (*sources, *arguments.values()) if isinstance(each, Lost)), None)
    return state.arrived(stages.build(method, sources, arguments)) if lost is None else lost


def _graph(dataset: Any) -> bytes:
    held = [tensor for stage in stages.walk(dataset) for tensor in getattr(stage, "_tensors", ())]
    if sum(each._numpy().nbytes for each in held if each.dtype != tf.variant and each.shape.rank) > LARGEST_GRAPH:
        raise Unmovable("a tf.data pipeline too large to serialise")
    serialised = dataset._as_serialized_graph(external_state_policy=options.ExternalStatePolicy.IGNORE)
    graph = tf.compat.v1.GraphDef.FromString(serialised.numpy())
    traces.refuse_python(graph.library)
    nodes = {node.name: node for node in graph.node}
    for node in graph.node:
        if fresh := _FRESH_RESOURCES.get(node.op):  # in another process its name may be that of another's cache
            handle = nodes[node.input[-1]]
            handle.op = fresh
            handle.ClearField("attr")
    if any(node.op == "Const" and node.attr["dtype"].type == tf.resource.as_datatype_enum for node in graph.node):
        raise Unmovable("a tf.data pipeline that uses a TensorFlow resource")
    return graph.SerializeToString(deterministic=True)


def _from_graph(graph: bytes, element_spec: Any, startup: context.Startup, *drawn: Any) -> Any:
    context.configure(startup)
    parsed = tf.compat.v1.GraphDef.FromString(graph)
    digest = hashlib.sha256(b"".join(map(traces.constant, parsed.node))).hexdigest()
    with tf.device("CPU"):
        if counters := list(_share_counts(parsed)):
            graph = parsed.SerializeToString()
        dataset = tf.data.experimental.from_variant(tf.raw_ops.DatasetFromGraph(graph_def=graph), element_spec)
    vars(dataset).update({_DIGEST: digest, _SHUFFLES: counters})
    _put_drawn(dataset, drawn)
    return state.arrived(dataset)


def _share_counts(graph: Any) -> Iterator[Any]:
    """Have each seeded shuffle of the graph draw its orders from a small stage of ours, which can be asked."""
    nodes = {node.name: node for node in graph.node}
    for node in graph.node:
        if node.op == "ShuffleDatasetV3" and node.attr["reshuffle_each_iteration"].b:
            seed, seed2 = (int(tf.make_ndarray(nodes[name].attr["value"].tensor)) for name in node.input[2:4])
            if seed or seed2:
                arguments = {"buffer_size": 1, "seed": seed, "seed2": seed2, "reshuffle_each_iteration": True}
                counter = stages.build("shuffle", (tf.data.Dataset.range(1),), arguments)
                own = tf.compat.v1.GraphDef.FromString(counter._as_serialized_graph().numpy()).node
                (handle,) = (
                    each
                    for each in own
                    if each.op == "Const" and each.attr["dtype"].type == tf.resource.as_datatype_enum
                )
                handle.name = node.input[-1]
                nodes[handle.name].CopyFrom(handle)
                yield counter
