"""Runs made of records alone, for what no test can wait for or own: twelve hours, or two GPUs."""

import math
import random
from dataclasses import dataclass

from made_up import alter

from colabguard.records import Cause, Change, Diagnosis, Fidelity, Frame, Knob, Origin
from colabguard.records.machine import Gpu, Runtime
from colabguard.records.remedies import Ceiling, Remedy
from colabguard.records.run import Activity, Attempt, Progress, Sample, Status
from colabguard.records.units import GB, MB
from colabguard.run import Run

CELL = "<ipython-input-3-abc>"
BATCH = Knob("batch", "train", 256, "loader.batch_size", "", Origin.SINK)
WORKERS = Knob("workers", "train", 2, "loader.num_workers", "", Origin.SINK)
LOWERED = Change("loader.batch_size", "", 256, 96, Fidelity.CHANGED, "each step sees fewer samples", "batch")
FIXED = {"weights": 400 * MB, "gradients": 400 * MB, "optimizer": 800 * MB, "other": 300 * MB}


@dataclass(frozen=True)
class Thrift(Remedy):
    """Any remedy that is no size."""

    words: str = "activations recomputed in the backward pass"

    def __str__(self):
        return self.words


def new_run(gpus=0):
    tier = "Colab T4" if gpus else "Colab CPU"
    machine = Runtime("colab", tier, 2, 12 * GB, 11 * GB, 6 * GB, 6 * GB, 70 * GB, (Gpu("Tesla T4", 16 * GB),) * gpus)
    return Run(machine, 10 * GB, 6, "for epoch in range(10):")


def begin(run, lowered=False):
    attempt = Attempt(len(run.attempts) + 1, began=run.seconds, knobs=[BATCH, WORKERS], activity=Activity.TRAINING)
    if lowered:
        alter(attempt, remedies=(Ceiling("batch", ("train",), 256, 96),))
        alter(attempt, changes=[LOWERED])
    run.attempts.append(attempt)
    return attempt


def advance(run, seconds, ram=lambda share: 6 * GB, gpu=lambda share: 9 * GB):
    """Add four readings a second. `ram` and `gpu` are functions of the share of the time that has passed."""
    attempt, noise, gpus = run.attempts[-1], random.Random(0), len(run.runtime.gpus)
    count = round(4 * seconds)
    for index in range(1, count + 1):
        share = index / count
        run.seconds += 0.25
        alter(attempt, steps=attempt.steps + 3)
        loss = 2.3 * math.exp(-attempt.steps / 200) + 0.1 + 0.1 * noise.random()
        used, on_gpu = int(ram(share)), (int(gpu(share)),) * gpus
        busy = (0.8 + 0.15 * noise.random(),) * gpus
        alter(
            attempt,
            curve=attempt.curve.plus(
                Sample(run.seconds, used, used, 1 + noise.random() / 3, on_gpu, busy, attempt.steps, loss)
            ),
        )
        alter(attempt, peak_ram=max(attempt.peak_ram, used))
        alter(attempt, peak_gpu=max([attempt.peak_gpu, *on_gpu]))
    alter(attempt, seconds=run.seconds - attempt.began)
    alter(attempt, progress=Progress(4, 10, 30, 120, loss, 12.0, 3600.0))


def fail(run, cause=Cause.HOST_OOM, summary="ran out of RAM", **more):
    details = {
        "advice": ("Lower the batch size.",),
        "evidence": ("Unable to allocate 4.0 GiB", "a later line"),
        "where": Frame(CELL, 14, "train", "loss.backward()"),
    }
    alter(run.attempts[-1], diagnosis=Diagnosis(cause, summary, **details | more))


def rescued(seconds=60, gpus=0, status=Status.SUCCEEDED):
    run = new_run(gpus)
    begin(run)
    if gpus:
        advance(run, seconds / 6, lambda share: 3 * GB * share**0.3, lambda share: 16 * GB * share)
        fail(run, Cause.GPU_OOM, "ran out of GPU memory")
    else:
        advance(run, seconds / 6, lambda share: 10 * GB * share)
        fail(run)
    begin(run, lowered=True)
    advance(run, seconds * 5 / 6, lambda share: 6 * GB * min(1, 10 * share))
    run.status = status
    return run


def measured(gpus=1, status=Status.SUCCEEDED):
    """Two shortages, a smaller batch and then another remedy, and what each attempt's step needs."""
    run = rescued(gpus=gpus, status=status)
    alter(run.attempts[1], diagnosis=run.attempts[0].diagnosis)
    alter(attempt := begin(run, lowered=True), remedies=(*attempt.remedies, Thrift()))
    advance(run, 20)
    for attempt, activations in zip(run.attempts, (29 * GB, 15 * GB, 5 * GB), strict=True):
        alter(attempt, memory={**FIXED, "activations": activations, "data": activations // 50})
    return run
