"""Whether memory grows with the steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from colabguard.records import units
from colabguard.records.run import Attempt, Sample

MIN_STEPS = 10
MIN_GROWTH = 50 * units.MB
_PARTS = 6


class Growth(NamedTuple):
    per_step: float
    total: int
    steps: int

    def __str__(self) -> str:
        return f"grew by about {units.size(self.per_step)} a step over {self.steps:,} steps"


def ram_growth(attempt: Attempt) -> Growth | None:
    return _growth(attempt, lambda sample: sample.ram_low)


def gpu_growth(attempt: Attempt) -> Growth | None:
    return _growth(attempt, lambda sample: sum(sample.gpu_memory))


def _growth(attempt: Attempt, level: Callable[[Sample], int]) -> Growth | None:
    """The growth, if the floor rises in every part of the run. Warming up levels off, and a batch is one jump."""
    samples = [sample for sample in attempt.curve.samples if sample.steps]
    samples = list({sample.steps: sample for sample in reversed(samples)}.values())[::-1]  # as each step began
    samples = samples[:-1]  # the last may have seen the process end and give everything back
    if len(samples) < _PARTS or samples[-1].steps - samples[0].steps < MIN_STEPS:
        return None
    parts = [samples[len(samples) * part // _PARTS : len(samples) * (part + 1) // _PARTS] for part in range(_PARTS)]
    floors = [min(part, key=level) for part in parts]
    total, steps = level(floors[-1]) - level(floors[0]), floors[-1].steps - floors[0].steps
    if total < MIN_GROWTH or steps <= 0:
        return None
    rates = [(level(b) - level(a)) / max(b.steps - a.steps, 1) for a, b in zip(floors, floors[1:], strict=False)]
    return Growth(total / steps, total, steps) if min(rates) >= 0.4 * total / steps else None


def leak_advice(growing: tuple[str, ...]) -> str:
    what = f"`{growing[0]}` grows" if growing else "Something grows"
    return (
        f"{what} with every step. If it gathers results, keep numbers (loss.item()) or copies in RAM"
        " (.detach().cpu()), not tensors with their graphs. If it gathers a dataset, load that batch by batch instead."
    )
