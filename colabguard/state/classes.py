"""Classes that travel by value: what cloudpickle's reducer leaves out, or does a second time."""

from __future__ import annotations

import contextlib
import enum
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from colabguard.system.places import is_users_class


def amend(cls: type, value: Any) -> Any:
    """`value` is what cloudpickle reduces the class to."""
    if not isinstance(value, tuple) or len(value) != 6:
        return value
    make, arguments, state, _, _, setter = value
    if issubclass(cls, enum.Enum):
        members = {name: (each._name_, _own_attributes(each)) for name, each in cls.__members__.items()}
        return make, arguments, (setter, state, members), None, None, _fill_enum
    metaclass, name, bases, body, *rest = arguments
    if issubclass(cls, tuple) and "__orig_bases__" in vars(cls):  # NamedTuple would build another class
        bases, body = cls.__bases__, {**body, "__orig_bases__": vars(cls)["__orig_bases__"]}
    if metaclass.__name__ == "_TypedDictMeta":  # it refuses its own base, and the state has all the keys
        bases = ()
    if "__slots__" in vars(cls):  # they count only when the class is made
        body = {**body, "__slots__": vars(cls)["__slots__"]}
    attributes = {key: each for key, each in state[0].items() if not _is_slot_of(cls, each)}
    attributes["__qualname__"] = cls.__qualname__
    arguments = (functools.partial(_create, metaclass), name, bases, body, *rest)
    return make, arguments, (attributes, *state[1:]), None, None, setter


def _is_slot_of(cls: type, value: object) -> bool:
    return type(value) is types.MemberDescriptorType and value.__objclass__ is cls


def _create(metaclass: Any, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
    """Without the user's hooks. They ran on the other side, and what they did travels with the rest."""
    library: Any = next(each for each in metaclass.__mro__ if not is_users_class(each))
    prepared = library.__prepare__(name, bases)
    prepared.update(body)
    with _without_hooks({each for base in bases for each in base.__mro__ if is_users_class(each)}):
        cls = library.__new__(metaclass, name, bases, prepared)
        library.__init__(cls, name, bases, prepared)
    return cls


@contextlib.contextmanager
def _without_hooks(classes: Iterable[type]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for cls in classes:
            if hook := vars(cls).get("__init_subclass__"):
                type.__delattr__(cls, "__init_subclass__")
                undo.callback(type.__setattr__, cls, "__init_subclass__", hook)
        yield


def _own_attributes(member: enum.Enum) -> dict[str, Any]:
    return {name: value for name, value in vars(member).items() if not (name[0] == name[-1] == "_")}


def _fill_enum(cls: Any, parts: tuple[Any, Any, dict[str, tuple[str, dict[str, Any]]]]) -> None:
    setter, state, members = parts
    setter(cls, state)
    for name, (first_name, attributes) in members.items():
        member = cls._member_map_.get(first_name) or getattr(cls, name)
        cls._member_map_.setdefault(name, member)  # an alias
        vars(member).update(attributes)
