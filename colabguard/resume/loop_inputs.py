"""The data that a resumable loop reads and does not change, which another run must have too for it to go on.

A variable that the loop changes is its state, and may begin with other values, as unseeded weights do.
"""

from __future__ import annotations

import dis
import types
from collections.abc import Iterator
from typing import Any

from colabguard.resume.aspects import Aspect
from colabguard.resume.signatures import is_a, length
from colabguard.system import places


class LoopInputs:
    def __init__(self, frame: types.FrameType) -> None:
        self._frame = frame
        code, variables = frame.f_code, self._variables()
        made = {each.argval for each in dis.get_instructions(code) if each.opname.startswith("STORE_")}
        names = {*global_inputs(code, frame.f_globals), *code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._before = {
            name: Aspect(value)
            for name in sorted(names)
            if is_input(value := variables.get(name)) and not (name in made and _is_real(value))
        }
        for aspect in self._before.values():
            aspect.let_go()

    def unchanged(self) -> dict[str, int]:
        """Their digests, for a checkpoint."""
        now = self._variables()
        self._before = {
            name: aspect
            for name, aspect in self._before.items()
            if Aspect(now.get(name)).changeable == aspect.changeable
        }
        return {name: aspect.digest for name, aspect in self._before.items()}

    def other_than(self, stored: dict[str, int]) -> str | None:
        """The first variable that held other data when a checkpoint was taken."""
        known = self._before
        return next((name for name in stored if name in known and known[name].digest != stored[name]), None)

    def _variables(self) -> dict[str, Any]:
        return {**self._frame.f_globals, **places.local_variables(self._frame)}


def global_inputs(code: types.CodeType, scope: dict[str, Any]) -> dict[str, Any]:
    """The global variables with data that this code reads."""
    return {name: scope[name] for name in sorted(_globals_read(code, scope, set())) if is_input(scope.get(name))}


def _globals_read(code: types.CodeType, scope: dict[str, Any], seen: set[types.CodeType]) -> Iterator[str]:
    """Also by the functions of the same module that it names."""
    seen.add(code)
    names = [each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    yield from names
    functions = (each for each in map(scope.get, names) if type(each) is types.FunctionType)
    for inner in (*code.co_consts, *(each.__code__ for each in functions if each.__globals__ is scope)):
        if type(inner) is types.CodeType and inner not in seen:
            yield from _globals_read(inner, scope, seen)


def is_input(value: Any) -> bool:
    """True for loaders, datasets, arrays, tables and other collections."""
    if is_a(value, "torch.utils.data", "DataLoader") or is_a(value, "torch.utils.data", "Dataset"):
        return True
    cls = type(value)
    is_collection = cls is set or (hasattr(cls, "__getitem__") and not issubclass(cls, str | type))
    return is_collection and not (cls in (list, dict, set) and length(value) == 0)  # an empty one awaits results


def _is_real(value: Any) -> bool:
    """Such an array, if the function makes it, may be drawn anew each time, as a GAN's fixed noise is."""
    return hasattr(type(value), "__dlpack__") and "float" in str(value.dtype)
