"""TrainingArguments: the sizes that it holds, and the options that need workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from colabguard.probe import Probe
from colabguard.records import Knob, Origin

TRAIN, EVAL = "per_device_train_batch_size", "per_device_eval_batch_size"
_WORKERS = "dataloader_num_workers"
_WITHOUT_WORKERS = {"prefetch_factor": None, "persistent_workers": False, "multiprocessing_context": None}


def instrument(probe: Probe, module: Any) -> None:
    def check(original: Callable[..., Any], args: Any) -> Any:
        """The count may have been lowered at its source, which knows nothing of these options."""
        _follow_workers(args)
        return original(args)

    if any(ceiling.kind == "workers" and ceiling.new == 0 for ceiling in probe.plan.ceilings):
        probe.wrap(module.TrainingArguments, "__post_init__", check)


def fit(args: Any, name: str, probe: Probe) -> None:
    """For arguments from an earlier cell. Batch sizes are only reported: the Trainer lowers them when it runs."""
    probe.limit(Knob("batch", "train", getattr(args, TRAIN), f"{name}.{TRAIN}", "", Origin.VARIABLE))
    probe.limit(Knob("batch", "eval", getattr(args, EVAL), f"{name}.{EVAL}", "", Origin.VARIABLE))
    if workers := getattr(args, _WORKERS):
        setattr(args, _WORKERS, probe.fit(Knob("workers", "train", workers, f"{name}.{_WORKERS}", "", Origin.VARIABLE)))
        _follow_workers(args)


def _follow_workers(args: Any) -> None:
    if not getattr(args, _WORKERS):
        for option, off in _WITHOUT_WORKERS.items():
            if hasattr(args, f"dataloader_{option}"):
                setattr(args, f"dataloader_{option}", off)
