"""Digests of what a call trains with, which tell whether a checkpoint is that call's.

They read all of the data. They leave out what differs between two attempts at the same work: the sizes that a retry
may lower, models and random generators that the data refers to, and private counters.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from colabguard.resume import released
from colabguard.resume.signatures import Data, is_a, is_array, is_size
from colabguard.state.digests import Digester
from colabguard.system.places import is_users_class

_NOT_DATA = (
    ("torch.nn", "Module"),
    ("torch", "Generator"),
    ("numpy.random", "Generator"),
    ("numpy.random", "RandomState"),
    ("keras.src.layers.layer", "Layer"),
    ("lightning.pytorch", "Trainer"),
    ("pytorch_lightning", "Trainer"),
    ("transformers.trainer", "Trainer"),
    ("logging", "Logger"),
    ("tqdm.std", "tqdm"),
)
_MOST_SETTINGS = 255  # a longer dict is data, such as a vocabulary with the word "batch"


class Aspect:
    """Make one before the training, which may change the value. What cannot change is read when first needed.

    `as_released` gives what a checkpoint of an earlier format holds for the value.
    """

    def __init__(self, value: Any, as_released: Callable[[Any], Any] = released.of_setup) -> None:
        digester = _Digester(defer=True)
        self.changeable, self._unread = digester.digest(value), digester.unread
        self._as_released: Callable[[], Any] = functools.cache(lambda: as_released(value))

    @functools.cached_property
    def digest(self) -> int:
        unread, self._unread = self._unread, []
        return _Digester().of_parts([self.changeable, *unread])

    def unread_bytes(self) -> int:
        return sum(each.size for each in self._unread)

    def matches(self, stored: Any) -> bool:
        return bool(stored == (self._as_released() if released.is_earlier(stored) else self.digest))

    def let_go(self) -> None:
        """Keep the value alive no longer. An earlier format's digest will then not match."""
        self._as_released = object


def digest(value: Any) -> int:
    return _Digester().digest(value)


class _Digester(Digester):
    def parts(self, obj: Any) -> Iterable[Any]:
        cls = type(obj)
        if cls is dict and len(obj) <= _MOST_SETTINGS:
            # In order, since loading an optimizer's state changes that of its settings.
            pairs = sorted(obj.items(), key=lambda pair: pair[0] if type(pair[0]) is str else "")
            obj = {key: value for key, value in pairs if not is_size(key) or is_array(value)}
        elif cls is Data:
            return (obj.value,)
        elif self.contents_for(cls):  # spares a list of small tensors the tests below
            pass
        elif is_a(obj, "torch.utils.data", "DataLoader"):
            return obj.dataset, *(getattr(obj.sampler, name, None) for name in ("indices", "weights"))
        elif cls.__module__ != "builtins" and any(is_a(obj, *each) for each in _NOT_DATA):
            return (cls.__name__,)
        return super().parts(obj)

    def attributes(self, obj: Any) -> dict[str, Any]:
        found = super().attributes(obj).items()
        return {name: value for name, value in found if not name.startswith("_") or _may_hold_data(type(value))}


def _may_hold_data(cls: type) -> bool:
    return cls is not str and (hasattr(cls, "__getitem__") or hasattr(cls, "__iter__") or is_users_class(cls))
