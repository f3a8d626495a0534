"""Save nothing for the graphs of a call that no backward pass has used.

no_grad would give partial gradients in silence. Here the graph is built, but empty, so it sees a backward pass that
does come for it, and then voids the attempt.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_pre_hook

from colabguard.frameworks.torch.calls import Handler, ModelCall, Rank, Seam
from colabguard.frameworks.torch.freeing import forget
from colabguard.knobs import sinks
from colabguard.probe import Probe
from colabguard.records import facts
from colabguard.records.remedies import DropGraphs


class Dropper(Handler):
    rank = Rank.DROPPING
    main_thread_only = True  # the hooks outlast the call, and each thread has its own

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._dropping = contextlib.ExitStack()
        probe.on_close(register_optimizer_step_pre_hook(self._stop).remove)
        probe.on_close(self._dropping.close)

    def handle(self, call: ModelCall) -> Any:
        self._stop()
        remedies = {each.site: each for each in self._probe.plan.of(DropGraphs)}
        if torch.is_grad_enabled() and (remedy := remedies.get(call.site)):
            self._report(call.model, remedy)
            # It lasts until the next model's call, since the loss that follows saves tensors too.
            wanted = functools.partial(self._wanted, remedy, next(Module.parameters(call.model)).is_cuda)
            self._dropping.enter_context(torch.autograd.graph.saved_tensors_hooks(forget, wanted))
        return call.proceed()

    def _stop(self, *_: Any) -> None:
        self._probe.check()
        self._dropping.close()

    def _report(self, model: Module, remedy: DropGraphs) -> None:
        what, place = f"{type(model).__name__} keeps no graph", sinks.here()
        reason, edit = "no backward pass used those graphs", f"put the call on {place} under `with torch.no_grad():`"
        self._probe.changed(remedy.applied(what, reason, edit, place, seconds=0))

    def _wanted(self, remedy: DropGraphs, on_card: bool, _: Any) -> None:
        """End the attempt for lack of the memory that the graph would have taken."""
        shortage = torch.OutOfMemoryError if on_card else MemoryError
        self._probe.remember(facts.GraphWanted(remedy.site))
        self._probe.void(shortage("A backward pass needs a graph that ColabGuard had dropped to save memory."))


def instrument(probe: Probe) -> None:
    Seam.of(probe).add(Dropper(probe))
