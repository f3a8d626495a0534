"""`colabguard.resumable`: checkpoints for loops in functions and scripts."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, Generic, TypeVar

from colabguard import probe as probes
from colabguard.probe.trampoline import passes_on
from colabguard.resume import aspects, released, signatures
from colabguard.resume.aspects import Aspect
from colabguard.resume.calls import Call
from colabguard.resume.identity import ENCLOSING
from colabguard.resume.loop_inputs import LoopInputs
from colabguard.resume.loop_state import LoopState, check
from colabguard.resume.replay import Place, describe, extended, is_small
from colabguard.state import settings
from colabguard.system import places

T = TypeVar("T")
_MOST_KEPT = 100_000  # skipped items of an iterator that are held, in case the loop has to start again


def resumable(iterable: Iterable[T], /, *objects: Any, **named: Any) -> Iterable[T]:
    """Iterate, and under a guard let a retry go on from the last finished iteration.

        for epoch in colabguard.resumable(range(10), model, optimizer, schedule, losses):

    The objects are saved between iterations and restored in place: anything with state_dict and load_state_dict,
    Keras models, arrays, tensors, random generators, lists and dicts. With none given, they are found among the
    caller's variables. The global random states, and the numbers and arrays that the loop assigns, are kept too.
    """
    if not hasattr(type(iterable), "__iter__") and not hasattr(type(iterable), "__getitem__"):
        raise TypeError(
            f"resumable() needs what the loop goes over first, such as range(epochs), not a {type(iterable).__name__}."
        )
    given = {f"argument {number}": each for number, each in enumerate(objects, 2)} | named
    for name, each in given.items():
        check(name, each)
    return iterable if probes.current is None else _Loop(iterable, given, sys._getframe(1))


class _Loop(Generic[T]):
    def __init__(self, iterable: Iterable[T], given: dict[str, Any], frame: FrameType) -> None:
        self._iterable, self._given, self._frame = iterable, given, frame
        self._what = f"The loop at {places.describe(frame.f_code.co_filename, frame.f_lineno)}"

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._iterable)

    def __iter__(self) -> Iterator[T]:
        probe = probes.current
        if probe is None or probe.role == "worker":
            return iter(self._iterable)
        return _Pass(self._iterable, self._given, self._frame, self._what, probe).run()

    def __reduce__(self) -> Any:
        return _itself, (self._iterable,)


class _Pass:
    """One time through the loop."""

    def __init__(
        self, iterable: Iterable[Any], given: dict[str, Any], frame: FrameType, what: str, probe: probes.Probe
    ) -> None:
        self._iterable, self._probe = iterable, probe
        self._state = state = LoopState(given, frame, iterable)
        # The attempts of one run have the same inputs, and only a checkpoint outside its folder can meet another.
        self._run = os.path.dirname(probe.folder)
        is_private = Path(probe.plan.checkpoint_dir or probe.folder).is_relative_to(self._run)
        self._inputs = None if is_private else LoopInputs(frame)
        self._ranks = int(os.environ.get("WORLD_SIZE") or 1)
        outline = signatures.length(iterable), iterable if type(iterable) in (range, list, tuple) else None
        identity = {"setup": Aspect(state.identity()), "outline": Aspect(outline, released.of_data)}
        self._call = Call(probe, what, identity, state.size(), self._ranks)
        self._place = Place(entry_random=settings.read(only_random=True), trail=0)
        self._announced = 0

    @passes_on
    def run(self) -> Iterator[Any]:
        items, outer, random = self._start(), os.environ.get(ENCLOSING), None
        place = self._place
        try:
            for item in items:
                # Only now is it known that more follows. So a resumed loop runs at least once, and sets its variables.
                if random is not None:
                    self._save(random)
                if not place.iterations:
                    place.first_item = _digest(item)
                os.environ[ENCLOSING] = f"{self._call.name}@{place.iterations}"
                yield item
                place.iterations, place.trail, random = place.iterations + 1, extended(place.trail, item), None
                if self._is_due(place.iterations):
                    place.last_item, random = _digest(item), settings.read(only_random=True)
            self._call.finish()
        finally:
            settings.put_environment({ENCLOSING: outer})

    def _save(self, random: settings.Values) -> None:
        place = self._place

        def state() -> dict[str, Any]:
            inputs = {"run": self._run, "inputs": self._inputs.unchanged()} if self._inputs else {}
            return {"objects": self._state.capture(), "random": random, "entry random": place.entry_random, **inputs}

        if self._call.save(
            state, done=place.iterations, first=place.first_item, last=place.last_item, trail=place.trail
        ):
            self._call.drop_inner()

    def _is_due(self, done: int) -> bool:
        """Ranks must save at the same iteration. The first names the next one, which none can pass without it."""
        if self._ranks == 1 or self._probe.plan.checkpoint_every == 0:
            return self._call.is_due()
        if not self._call.rank and self._announced < done and self._call.is_due():
            self._announced = done + 1
            with contextlib.suppress(OSError):
                self._signal(done + 1).touch()
        return self._signal(done).exists()

    def _signal(self, done: int) -> Path:
        return Path(self._probe.folder, f"{self._call.name}-{done}.due")

    def _misfit(self, saved: dict[str, Any]) -> str | None:
        is_foreign = saved.get("run", self._run) != self._run
        if is_foreign and self._inputs and (name := self._inputs.other_than(saved["inputs"])):
            return f"its checkpoint was made with other data (`{name}`)"
        return self._state.misfit(saved["objects"])

    @passes_on
    def _start(self) -> Iterator[Any]:
        """The items that are left."""
        call = self._call
        if not (saved := call.load(self._misfit)):
            return iter(self._iterable)
        place = Place(0, saved["done"], saved["entry random"], saved["last"], saved["first"], saved.get("trail"))
        settings.write(place.entry_random)
        items = iter(self._iterable)
        skipped = _Skipped(items)
        if not place.skip(skipped if items is self._iterable else items, _digest):
            if skipped.kept is not None:
                settings.write(self._place.entry_random)
                call.restarted("it does not give the same items as before")
                return itertools.chain(skipped.kept, self._iterable)
            self._probe.note(
                f"{call.what} went on by position. Its items differ from those before, and an iterator cannot start "
                "again."
            )
        self._state.restore(saved["objects"])
        settings.write(saved["random"])
        self._place = place
        call.resumed(describe(call.what[0].lower() + call.what[1:], place.iterations))
        return items


class _Skipped:
    """An iterator gives its items only once, so they are kept while they are few and small."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self.kept: list[Any] | None = []

    def __iter__(self) -> Iterator[Any]:
        for item in self._items:
            if self.kept and not (len(self.kept) < _MOST_KEPT and is_small(item)):
                self.kept = None
            if self.kept is not None:
                self.kept.append(item)
            yield item


def _digest(item: Any, like: Any = 0) -> Any:
    return released.of_data(item) if released.is_earlier(like) else aspects.digest(item)


def _itself(value: Any) -> Any:
    return value
