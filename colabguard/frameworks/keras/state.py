"""How Keras objects move between processes: attribute by attribute.

Their own pickle goes through get_config(), which a notebook's classes often lack, and makes a copy of every part.
"""

from __future__ import annotations

import inspect
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.ops.node import Node
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils import backend_utils, module_utils, tracking

from colabguard.state.adapters import ATTRIBUTES, FROZEN, Adapters, Patcher, Unmovable

# Compiled steps and what a call left behind. Keras makes them again.
_CACHES = ("train_function", "test_function", "predict_function", "_eval_epoch_iterator")
_BY_VARIABLE = ("_trainable_variables_indices", "_weight_decay_by_var_key", "_exclude_from_weight_decay_cache")
_BY_VARIABLE += ("_var_to_optimizer_idx",)  # type: ignore[assignment]

Pairs = tuple[tuple[Any, Any], ...]


def adapt(adapters: Adapters) -> None:
    reducers, patchers = adapters.reducers, adapters.patchers
    patcher = Patcher(_capture, _put, shallow=True)
    # Layer is named apart, since on PyTorch its base class Module comes before KerasSaveable.
    for cls in (
        KerasSaveable,
        keras.Layer,
        tracking.Tracker,
        backend_utils.DynamicBackend,
        keras.callbacks.TensorBoard,
    ):
        reducers[cls], patchers[cls] = _reduce, patcher
    reducers[Node], patchers[Node] = _reduce_node, ATTRIBUTES
    for name in ("TrackedList", "TrackedDict", "TrackedOrderedDict", "TrackedSet"):
        if hasattr(tracking, name):
            reducers[getattr(tracking, name)] = _reduce_tracked
    reducers[module_utils.LazyModule] = _reduce_lazy
    patchers[module_utils.LazyModule] = patchers[inspect.Signature] = patchers[inspect.Parameter] = FROZEN


def _instance(cls: Any) -> Any:
    """Past Layer.__new__, whose wrapper of build() is among the attributes."""
    base: Any = next((base for base in (OrderedDict, dict, list, set) if issubclass(cls, base)), object)
    return base.__new__(cls)


def _reduce(obj: Any) -> Any:
    return _instance, (type(obj),), _capture(obj), None, None, _put


def _capture(obj: Any) -> tuple[Pairs, Pairs]:
    """Its attributes, and apart from them those that hold ids, with the objects in place of their ids."""
    plain = dict(vars(obj))
    keyed: dict[str, tuple[Any, ...]] = {}
    if isinstance(obj, tracking.Tracker):
        stores = obj.config.items()
        keyed["stored_ids"] = (_stored_ids, tuple((name, tuple(store)) for name, (_, store) in stores))
    elif isinstance(obj, keras.Optimizer):
        keyed |= _optimizer_keys(plain)
    elif isinstance(obj, keras.callbacks.TensorBoard):  # it opens its writers again
        keyed |= {"_writers": (dict, ()), "_prev_summary_state": (list, ())}
    elif isinstance(obj, keras.Operation):
        plain |= {name: None for name in _CACHES if name in plain}
        if "_loss_ids" in plain:
            keyed["_loss_ids"] = (_ids, tuple(plain.get("_losses", ())))
        if isinstance(obj, keras.Function) and "_nodes" in plain:
            keyed["_nodes"] = (_node_keys, _nodes(obj))
    return tuple(item for item in plain.items() if item[0] not in keyed), tuple(keyed.items())


def _put(obj: Any, state: tuple[Pairs, Pairs]) -> None:
    plain, keyed = state
    attributes = object.__getattribute__(obj, "__dict__")
    attributes.clear()
    attributes.update(plain)
    attributes.update((name, make(objects)) for name, (make, objects) in keyed)


def _ids(objects: tuple[Any, ...]) -> set[int]:
    return set(map(id, objects))


def _stored_ids(stores: Pairs) -> dict[str, set[int]]:
    return {name: _ids(objects) for name, objects in stores}


def _nodes(function: Any) -> Pairs:
    operations = {str(id(node.operation)): node.operation for row in function._nodes_by_depth.values() for node in row}
    keys = [key.partition("_") for key in function._nodes]
    suffixes: dict[str, list[str]] = {}
    for number, _, suffix in sorted(keys):
        suffixes.setdefault(number, []).append(suffix)
    return tuple((operation, suffix) for number, operation in operations.items() for suffix in suffixes.get(number, ()))


def _node_keys(nodes: Pairs) -> set[str]:
    return {f"{id(operation)}_{suffix}" for operation, suffix in nodes}


def _key(holder: Any) -> Any:
    """What an optimizer knows a variable by: on TensorFlow a name that is unique in one process, else its id."""
    return vars(holder).get("_unique_id") or id(holder)


def _optimizer_keys(attributes: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    variables = attributes.get("_trainable_variables", ())
    holders = [each._value if hasattr(getattr(each, "_value", None), "_unique_id") else each for each in variables]
    by_key = {_key(holder): holder for holder in holders}
    keyed: dict[str, tuple[Any, ...]] = {}
    for name in _BY_VARIABLE:
        if name in attributes:
            items = attributes[name].items()
            keyed[name] = (_by_key, tuple((by_key[key], value) for key, value in items if key in by_key))
    if excluded := attributes.get("_exclude_from_weight_decay"):
        if not by_key:
            raise Unmovable("an optimizer that excludes variables from weight decay and is not built yet")
        keyed["_exclude_from_weight_decay"] = (_keys, tuple(by_key[key] for key in by_key if key in excluded))
    return keyed


def _by_key(items: Pairs) -> dict[Any, Any]:
    return {_key(holder): value for holder, value in items}


def _keys(holders: tuple[Any, ...]) -> set[Any]:
    return set(map(_key, holders))


def _reduce_tracked(container: Any) -> Any:
    """Its own methods would track each item anew, with a tracker that is yet to arrive."""
    items = tuple(container.items() if isinstance(container, dict) else container)
    return _instance, (type(container),), (dict(vars(container)), items), None, None, _fill


def _fill(container: Any, state: tuple[dict[str, Any], tuple[Any, ...]]) -> None:
    attributes, items = state
    vars(container).update(attributes)
    if isinstance(container, dict):
        put: Callable[..., None] = (OrderedDict if isinstance(container, OrderedDict) else dict).__setitem__
        for key, value in items:
            put(container, key, value)
    elif isinstance(container, list):
        list.extend(container, items)
    else:
        set.update(container, items)


def _reduce_lazy(module: Any) -> Any:
    name = next((name for name, value in vars(module_utils).items() if value is module), None)
    return (getattr, (module_utils, name)) if name else _reduce(module)


class _Nodes(threading.local):
    """Nodes link each layer to the next, and following them would overflow the stack in a deep model.

    So the first node that a pickler meets carries the attributes of all the others, as a flat list.
    """

    waiting: deque[Any] | None = None


_nodes_met = _Nodes()


def _reduce_node(node: Any) -> Any:
    if _nodes_met.waiting is not None:
        _nodes_met.waiting.append(node)
        return _instance, (type(node),)
    return _instance, (type(node),), _Listing(node), None, None, _fill_nodes


class _Listing:
    def __init__(self, first: Any) -> None:
        self._first = first

    def __reduce__(self) -> Any:
        return list, (), None, self._items()

    def _items(self) -> Iterator[Any]:
        waiting = _nodes_met.waiting = deque([self._first])
        try:
            while waiting:
                while waiting:
                    node = waiting.popleft()
                    yield node, dict(vars(node))
                yield from (None, None)  # the pickler reads ahead, so the last item may still bring more nodes
        finally:
            _nodes_met.waiting = None


def _fill_nodes(_: Any, listing: list[Any]) -> None:
    for node, attributes in filter(None, listing):
        vars(node).update(attributes)
