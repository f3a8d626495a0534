"""For each kind of object: how to see that it changed, and how to repeat the change on its twin."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

from colabguard.state import registry
from colabguard.state.adapters import ATTRIBUTES, FROZEN, Patcher
from colabguard.state.pickling import ATOMS, is_importable, is_plain
from colabguard.system import nested

_BOOKKEEPING = {"__slotnames__", "_abc_impl", "__annotations__", "__annotations_cache__", "__annotate_func__"}


CONTAINER = Patcher(nested.contents, nested.refill, shallow=True)
REDUCED = Patcher(vars, lambda *_: None)  # a marker: compare what it pickles as, and set that as its state


def lookup() -> Callable[[Any], tuple[Patcher, ...]]:
    """A memoised function that gives the patchers of an object."""
    known = registry.adapters()
    adapted, reducer_for = known.patchers.lookup(), known.reducers.lookup()

    @functools.cache
    def for_type(cls: type) -> tuple[Patcher, ...]:
        if patcher := adapted(cls):
            return () if patcher is FROZEN else (patcher,)
        if issubclass(cls, nested.CONTAINERS):
            return (CONTAINER,) if cls in nested.CONTAINERS else (CONTAINER, ATTRIBUTES)
        return (ATTRIBUTES,) if not reducer_for(cls) and is_plain(cls) else (REDUCED,)

    def for_object(obj: Any) -> tuple[Patcher, ...]:
        cls: Any = type(obj)
        if cls is types.FunctionType or issubclass(cls, type):
            if is_importable(obj):
                return ()
            return for_type(cls) if cls is types.FunctionType else (ATTRIBUTES,)
        return for_type(cls)

    return for_object


def attributes(obj: Any) -> dict[str, Any]:
    cls = type(obj)
    if issubclass(cls, type):
        return {name: value for name, value in vars(obj).items() if name not in _BOOKKEEPING}
    return nested.attributes(obj, with_class=True)  # lazy and parametrized modules change theirs


def put_attributes(obj: Any, changed: dict[str, Any], removed: list[str] | None) -> None:
    """Past __setattr__, which has had its say in the cell's process. With `removed` None, all others go."""
    if removed is None:
        now = attributes(obj)
        removed = [name for name in now if name not in changed]
        changed = {name: value for name, value in changed.items() if name not in now or now[name] is not value}
    is_class = issubclass(type(obj), type)
    base: Any = type if is_class else object
    for name in (*changed, *removed):
        is_slot = name == "__class__" or isinstance(getattr(type(obj), name, None), types.MemberDescriptorType)
        if not is_class and not is_slot:
            state = object.__getattribute__(obj, "__dict__")
            state.update({name: changed[name]}) if name in changed else state.pop(name, None)
        elif name in changed:
            base.__setattr__(obj, name, changed[name])
        else:
            base.__delattr__(obj, name)


def put_state(obj: Any, state: Any, setter: Any, removed: list[str]) -> None:
    """As pickle's BUILD does, but on an object that lives."""
    put_attributes(obj, {}, removed)
    if setter:
        setter(obj, state)
    elif hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
    else:
        for part in state if isinstance(state, tuple) else (state,):
            put_attributes(obj, part or {}, [])


def identical(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """A quick test that settles most objects: the very same attributes, in the same order."""
    return all(map(operator.is_, old.values(), new.values())) and list(old) == list(new)


def same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    cls = type(old)
    if cls is not type(new):
        return False
    if cls is tuple:
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(same, old, new)))
    return cls in ATOMS and old == new
