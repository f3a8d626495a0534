"""The Trainer gathers the outputs of a whole evaluation: how much that will be, and moving them off the card."""

from __future__ import annotations

import contextlib
import operator
import traceback
from collections.abc import Callable
from typing import Any

from colabguard.frameworks import _trainers
from colabguard.frameworks.torch.batches import tensors
from colabguard.frameworks.torch.remedies.stopwatch import Stopwatch
from colabguard.probe import Gauge, Probe
from colabguard.records import facts
from colabguard.records.remedies import OffloadOutputs


def instrument(probe: Probe, module: Any) -> None:
    if hasattr(module, "EvalLoopContainer"):  # from transformers 4.40
        _foresee(probe, module)
        _offload(probe, module)


def _foresee(probe: Probe, module: Any) -> None:
    """Say how much RAM the outputs will need. It can run out anywhere in the loop, so the stack need not show them."""
    piles: dict[int, tuple[int, int]] = {}  # bytes and batches so far
    batches = 0

    def evaluate(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal batches
        piles.clear()
        batches = operator.length_hint(args[0] if args else kwargs.get("dataloader"))
        result = original(trainer, *args, **kwargs)
        probe.gauges[Gauge.KEPT_OUTPUTS] = batches = 0
        return result

    def add(original: Callable[..., None], pile: Any, outputs: Any) -> None:
        size, count = piles.get(id(pile), (0, 0))
        for each in tensors(outputs):
            size += each.nbytes * (2 if each.is_cpu and pile.do_nested_concat else 1)  # joining copies the pile
        piles[id(pile)] = size, count + 1
        probe.gauges[Gauge.KEPT_OUTPUTS] = batches * sum(size / count for size, count in piles.values())
        original(pile, outputs)

    probe.wrap(module.Trainer, "evaluation_loop", evaluate)
    probe.wrap(module.EvalLoopContainer, "add", add)


def _offload(probe: Probe, module: Any) -> None:
    running: list[tuple[Stopwatch, Any]] = []  # for each evaluation, with its device

    def weigh(error: BaseException) -> None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            scope = frame.f_locals if frame.f_code.co_name == "evaluation_loop" else {}
            piles = [each.tensors for each in scope.values() if type(each) is module.EvalLoopContainer]
            if held := sum(each.nbytes for each in tensors(piles) if each.is_cuda):
                probe.remember(facts.OutputsOnCard(held))

    def evaluate(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        written, trainer.args.eval_accumulation_steps = trainer.args.eval_accumulation_steps, 1
        name, place = _trainers.named(trainer, "trainer")
        reason, edit = "the same outputs are gathered in RAM", "set eval_accumulation_steps=1 in TrainingArguments"
        what = f"{name} moves its evaluation's outputs off the GPU"
        timer = OffloadOutputs.timer(name)
        probe.changed(probe.plan.of(OffloadOutputs)[-1].applied(what, reason, edit, place, timer=timer))
        running.append((Stopwatch(probe, timer), trainer.args.device))
        try:
            return original(trainer, *args, **kwargs)
        finally:
            trainer.args.eval_accumulation_steps = written
            running.pop()

    def move(original: Callable[[Any], None], outputs: Any) -> None:
        with running[-1][0].running([running[-1][1]]) if running else contextlib.nullcontext():
            original(outputs)

    if probe.plan.of(OffloadOutputs):
        probe.wrap(module.Trainer, "evaluation_loop", evaluate)
        probe.wrap(module.EvalLoopContainer, "to_cpu_and_numpy", move)
    else:
        probe.on_shortage(weigh)
