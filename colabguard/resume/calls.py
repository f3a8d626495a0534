"""Checkpoints of one call that trains: a framework's fit() or train(), or a resumable loop.

call = Call(probe, "model.fit()", {"setup": Aspect(model_and_settings)}, bytes_of_state)
if saved := call.load():
    restore(saved)
    call.resumed("epoch 3 of model.fit()")
...
if call.is_due():
    call.save(lambda: state, epoch=4)
...
call.finish()
"""

from __future__ import annotations

import io
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from colabguard.probe import Probe
from colabguard.records import events, secrets
from colabguard.resume import options, store
from colabguard.resume.aspects import Aspect
from colabguard.resume.identity import name_of_call
from colabguard.state import archive, settings, stored_names
from colabguard.state.memory import Span
from colabguard.state.pickling import Pickler, Spans
from colabguard.state.unpickling import unpickler
from colabguard.system import places

State = dict[str, Any]
_MAIN = "namespace"
_ASPECTS = {  # of an identity, and why a checkpoint is of no use where that differs
    "setup": "its checkpoint was made with another model, other data or other settings",
    "data": "its checkpoint was made with other data",
    "layout": "a step means other samples at the new batch size",
    "outline": "its length or its items have changed, as they do with another batch size",
}


class Call:
    """Make one where the call begins: the same call of the next attempt gets the same files.

    `what` names it in notes. `size` is roughly its state's, in bytes. It goes on only from where all `ranks` saved.
    """

    def __init__(self, probe: Probe, what: str, identity: dict[str, Aspect], size: int, ranks: int = 1) -> None:
        self._probe, self.what, self.identity = probe, what, identity
        self.rank = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)
        self.name = name_of_call(probe, what, self.rank)
        self._folder = Path(probe.plan.checkpoint_dir or probe.folder)
        self._store = self._store_of(self.rank)
        self._store.begin()
        self._pace = store.Pace(probe.plan.checkpoint_every, lambda: self._estimate(size))
        self.found = self._newest(ranks)

    def load(self, misfit: Callable[[State], str | None] = lambda _: None) -> State | None:
        """All that save() was given, and the "random" states. `misfit` says why that is of no use, if it is not."""
        meta = self.found.meta if self.found else {}
        changed = [
            name for name, each in self.identity.items() if meta and not each.matches(meta["identity"].get(name))
        ]
        for aspect in self.identity.values():
            aspect.let_go()
        if not self.found:
            return None
        if self.found.lacks_secrets:
            secrets.learn_variables(places.users_variables())
            self.found = store.read(self.found.path)
        try:
            if changed:
                why: str | None = _ASPECTS[changed[0]]
            elif not (why := options.contradiction(meta, self._probe.plan)):
                why = misfit(saved := meta | unpickler(self.found, _notebooks).load())
        except Exception as error:
            why = f"its checkpoint did not load ({error!r})"
        if why:
            self.restarted(why)
        return None if why else saved

    def resumed(self, text: str) -> None:
        """Report that the call goes on from what was loaded, as in "step 120 of trainer.train()"."""
        if self.found:
            self._store.go_on(self.found)
        self._probe.emit(events.Resumed(text))

    def restarted(self, why: str) -> None:
        self._probe.note(f"{self.what} started from the beginning, because {why}.")

    def is_due(self, *, finishing: bool = False) -> bool:
        """At the end a little more is allowed, so that a failure after the training does not repeat it."""
        return self._pace.is_due(1.0, 0.1 if finishing else 0.0)

    def save(self, state: Callable[[], State], **notes: Any) -> bool:
        """Arrays and tensors are written without a copy. `notes` are JSON, and are in `found.meta` before any load."""

        def write(path: Path, meta: State, present: set[archive.Piece]) -> set[archive.Piece]:
            spans, payload, namespace = Spans(), io.BytesIO(), _notebooks(_MAIN)
            pickler = Pickler(payload, namespace, lambda obj: _refer(obj, spans, namespace))
            saved = {"random": settings.read(only_random=True), **state()}
            secrets.learn_variables(places.users_variables())
            pickler.dump(saved)
            if pickler.problems:
                raise pickle.PicklingError(f"its state holds {pickler.problems[0]}")
            meta |= {**notes, **options.meta_of(self._probe), "identity": identity}
            return archive.write(path, payload, spans.all, meta, present)

        identity = {name: aspect.digest for name, aspect in self.identity.items()}  # a cost that does not recur
        with self._pace.saving():
            if not self._store.current:  # what an abandoned start left is no part of this one
                self._store.drop_others()
            return self._store.save(self.what, write)

    def finish(self) -> None:
        """The call is over. Its last checkpoint stays, in case something after it fails."""
        self._store.drop_others()

    def drop_inner(self) -> None:
        """Remove the checkpoints of calls within this loop, once its own are past them."""
        for path in self._folder.glob(f"{self.name}+*-{self.rank}.[ab]"):
            store.remove(path)

    def _estimate(self, size: int) -> float:
        unread = sum(aspect.unread_bytes() for aspect in self.identity.values())
        return 0.01 + (size + unread / 10) / store.WRITE_SPEED

    def _store_of(self, rank: int) -> store.Store:
        return store.Store(self._folder, self._probe.note, f"{self.name}-{rank}.{{}}")

    def _newest(self, ranks: int) -> archive.Archive | None:
        others = (self._store_of(rank) for rank in range(ranks) if rank != self.rank and ranks > 1)
        theirs = [{each.meta["done"] for each in other.whole()} for other in others]
        why = None
        for found in self._store.whole():
            if not self.identity["setup"].matches(found.meta["identity"]["setup"]):
                why = _ASPECTS["setup"]
            elif all(found.meta["done"] in each for each in theirs):
                return found
            else:
                why = "its processes have no checkpoint of the same iteration"
        if why:
            self.restarted(why)
        return None


def _notebooks(name: str) -> Any:
    """The main module's variables, or the class of that name in it."""
    namespace = vars(sys.modules["__main__"])
    return namespace if name == _MAIN else namespace[name.removeprefix("class ")]


def _refer(obj: Any, spans: Spans, namespace: dict[str, Any]) -> Any:
    if issubclass(type(obj), Span):
        return spans.refer(obj)
    if issubclass(type(obj), type) and obj.__module__ == "__main__" and namespace.get(obj.__name__) is obj:
        return "class " + getattr(obj, "__name__", "")  # by value it would come back as a second class
    return _MAIN if obj is namespace else stored_names.refer(obj)
