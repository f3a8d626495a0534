"""What keeping the batch costs, where a step needs 1.5, 3 and 10 times the room that a limit of 1 GB leaves it.

    python benchmarks/keep_batch.py [--rounds N] [--times X ...] [--models NAME ...]

Each round trains a model with ample memory and under the guard, in turn, on one thread. A step's time is the
processor's, which other programs disturb least. It needs Linux and about 8 GB of free RAM.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from colabguard import history

LIMIT = 1e9
STEP_TARGETS, FINISH_TARGET = {1.5: 1.15, 3: 1.35, 10: 1.35}, 1.4
STEPS, STEPS_TO_FINISH = 3, 12  # the third is the first whose split is not checked


def transformer(batch: int) -> tuple[nn.Module, torch.Tensor]:
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, activation="gelu", batch_first=True)
    encoder = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(1000, 64), encoder, nn.Flatten(), nn.Linear(64 * 128, 10))
    return model, torch.randint(1000, (batch, 128))


def convolutional(batch: int) -> tuple[nn.Module, torch.Tensor]:
    blocks = [nn.Sequential(nn.Conv2d(a, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU()) for a in (1, *[16] * 7)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)), torch.randn(
        batch, 1, 64, 64
    )


MODELS = {"transformer": transformer, "convolutional": convolutional}


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def train(name: str, samples: int, part: int, steps: int) -> None:
    """Print what it took. With a part below the batch, it accumulates by hand."""
    torch.manual_seed(0)
    model, inputs = MODELS[name](samples)
    labels, optimizer = torch.randint(10, (samples,)), torch.optim.SGD(model.parameters(), 0.01)
    before, base = memory("VmRSS"), memory("RssAnon")
    for _ in range(steps):
        began = time.process_time()
        optimizer.zero_grad()
        for x, y in zip(inputs.split(part), labels.split(part), strict=True):
            (nn.functional.cross_entropy(model(x), y) * len(x) / samples).backward()
        optimizer.step()
    step, bias = time.process_time() - began, model[-1].bias.tolist()
    print(json.dumps({"base": base, "peak": memory("VmHWM") - before, "step": step, "bias": bias}))


def trial(name: str, samples: int, steps: int, *, part: int = 0, guarded: bool = False) -> dict:
    guard = [sys.executable, "-m", "colabguard", "run", "--fresh", "--ram-limit", str(int(LIMIT)), "--"] * guarded
    arguments = json.dumps([name, samples, part or samples, steps])
    began = time.monotonic()
    done = subprocess.run([*guard, sys.executable, __file__, "--train", arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (line,) = (each for each in done.stdout.splitlines() if each.startswith("{"))
    return {**json.loads(line), "seconds": time.monotonic() - began}


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="measurements of each way")
    parser.add_argument("--times", type=float, nargs="+", default=list(STEP_TARGETS), choices=list(STEP_TARGETS))
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    given, met = parser.parse_args(), True
    for name in given.models:
        sized = trial(name, 192, STEPS)
        fits = int(192 * (LIMIT - sized["base"]) / sized["peak"])
        for times in given.times:
            ratios, samples = [], int(times * fits)
            for _ in range(given.rounds):
                ample, kept = (trial(name, samples, STEPS, guarded=each) for each in (False, True))
                torch.testing.assert_close(kept["bias"], ample["bias"], atol=1e-5, rtol=1e-4)
                ratios.append(kept["step"] / ample["step"])
            attempts = history.recent(1)[0].attempts
            remedies = ", ".join(map(str, attempts[-1].remedies))
            print(f"{name}, {times} times too large: {len(attempts)} attempts, batch {samples}, {remedies}")
            print(f"  a step / with ample memory   {spread(ratios)}, target {STEP_TARGETS[times]}", flush=True)
            met &= statistics.median(ratios) <= STEP_TARGETS[times]
        if 3 in given.times:
            ways = [{"guarded": True}, {"part": fits}]
            pairs = [[trial(name, 3 * fits, STEPS_TO_FINISH, **way) for way in ways] for _ in range(given.rounds)]
            ratios = [kept["seconds"] / by_hand["seconds"] for kept, by_hand in pairs]
            print(f"{name}: to finish / accumulation by hand   {spread(ratios)}, target {FINISH_TARGET}", flush=True)
            met &= statistics.median(ratios) <= FINISH_TARGET
    return 0 if met else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        sys.exit(train(*json.loads(sys.argv[2])))
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(COLABGUARD_HOME=home, OMP_NUM_THREADS="1")
        sys.exit(main())
