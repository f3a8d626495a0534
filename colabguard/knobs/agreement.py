"""After a batch was lowered, its variable and all that was made from it agree again. This runs in the kernel.

The cell's process saw only what the cell reads. The rest follows it down here. Where something cannot follow, or only
an evaluation needed the lower size, all of them go back to the size as written.
"""

from __future__ import annotations

import argparse
import re
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from colabguard.knobs import derived, live
from colabguard.knobs.derived import Derived
from colabguard.knobs.families import Family
from colabguard.records import Change
from colabguard.sizing.names import kind_of, phase_of
from colabguard.state.pickling import ATOMS
from colabguard.system import libraries, places

_HOLDERS = (dict, list, tuple, types.SimpleNamespace, argparse.Namespace)


@dataclass
class Agreement:
    namespace: dict[str, Any]
    formulas: dict[str, Derived]  # by name, in the order in which they were computed
    written: Collection[str]  # by the cell
    changed: Collection[str]  # the variables in which the attempt has changed something
    batch_name: str | None

    def reach(self, family: Family, change: Change, trained: bool) -> str | None:
        """Bring the family to one size, if that change has split it. Returns the sentence for the report."""
        old, new, own = change.old, change.new, family.members[0]
        ours = [name for name in family.members if name in self.changed or name in self.written]
        if family.value not in (old, new) or variable_of(change.name) not in family.members:
            return None
        if not any(self._moves(family, ours, new, new)) or (family.value == new and own not in ours):
            return None
        stuck, moved = [name for name in family.counting if not self._can_follow(family, name, change)], {}
        if family.value == new or trained or phase_of(family.size) == "eval":
            if not stuck or own in self.written:
                moved = dict(self._moves(family, family.members, old, new))
                stuck += [name for name, went in moved.items() if not went]
            if not stuck or own in self.written:
                names = [name for name, went in moved.items() if went] + self._recompute(family)
                return f"To agree with the batch of {new}, {_listed(names)} changed with it." if names else None
        names = [name for name, _ in self._moves(family, [*ours, *map(variable_of, moved)], new, old)]
        names = [name for name in names if name not in moved] + self._recompute(family)
        why = f"`{stuck[0]}` was made for {old}" if stuck else f"{family.size} is {old}"
        return f"Since {why}, {_listed(names)} went back to that size after the cell."

    def _can_follow(self, family: Family, name: str, change: Change) -> bool:
        value = self.namespace[name]
        if name in self.written or name in self.formulas or isinstance(value, float | str | type | types.FunctionType):
            return True
        if type(value) is int:
            return kind_of(name, self.batch_name) == "batch"
        holds = (next(self._moves(family, [name], size, size), None) for size in (change.old, change.new))
        return any(holds) or derived.is_loader(value)

    def _moves(self, family: Family, names: list[str], old: int, new: int) -> Iterator[tuple[str, bool]]:
        """Give the new size to whatever has the old one. Yields each one's name, and whether it could take it."""
        hooks = list(libraries.hooks("rebatch"))
        seen: set[int] = set()

        def visit(value: Any, name: str, key: str, put: Callable[..., None] | None, depth: int) -> Iterator[Any]:
            if type(value) is int and value == old and put and kind_of(key, self.batch_name) == "batch":
                if variable_of(name) != family.members[0] or name == family.size:  # a config has other sizes
                    put(key, new)
                    yield name, True
            elif type(value) not in ATOMS and id(value) not in seen and len(seen) < live.MOST_OBJECTS:
                seen.add(id(value))
                went = next((went for hook in hooks if (went := hook(value, old, new)) is not None), None)
                if went is not None:
                    yield name, went
                elif depth < live.DEPTH and _may_hold_sizes(value):
                    for inner, label, part, setter in live.parts(value, name):
                        yield from visit(part, label, inner, setter, depth + 1)

        for name in dict.fromkeys(names):
            yield from visit(self.namespace[name], name, name, self.namespace.__setitem__, 0)

    def _recompute(self, family: Family) -> list[str]:
        """Counts follow. A fraction is more likely a result, such as a mean loss, unless the attempt changed it."""
        done = []
        for name, each in self.formulas.items():
            if name in family.members and (new := derived.again(each, family.members, self.namespace)) is not None:
                old = self.namespace[name]
                if new != old and (name in self.changed or old % 1 == new % 1 == 0):
                    self.namespace[name] = new
                    done.append(name)
        return done


def variable_of(name: str) -> str:
    """`loaders`, for `loaders['train'].batch_size`."""
    return re.split(r"[.\[]", name)[0]


def _may_hold_sizes(value: Any) -> bool:
    cls = type(value)
    return issubclass(cls, _HOLDERS) or places.is_users_class(value if issubclass(cls, type) else cls)


def _listed(names: list[str]) -> str:
    *most, last = [f"`{name}`" for name in dict.fromkeys(names)] or ["nothing"]
    return f"{', '.join(most)} and {last}" if most else last
