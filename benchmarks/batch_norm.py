"""How small may a part be before BatchNorm trains no better in it than at a batch that is lowered to that size?

    python benchmarks/batch_norm.py

Two small networks learn scikit-learn's digits, with a learning rate that was set for the whole batch.
"""

from __future__ import annotations

import contextlib
import statistics
import tempfile

import torch
from sklearn.datasets import load_digits
from torch import nn

from colabguard import probe
from colabguard.records.plan import Plan
from colabguard.records.remedies import Split

BATCH, EPOCHS, SEEDS, TRAINING = 64, 4, 5, 1280
PARTS = (2, 4, 8, 16)


def convolutional() -> nn.Module:
    blocks = [(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((1, 16), (16, 32))]
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *blocks[0], *blocks[1], nn.Flatten(), nn.Linear(128, 10))


def dense() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))


def error(build, seed: int, batch: int, part: int) -> float:
    """The percentage of held-out digits that it gets wrong."""
    torch.manual_seed(seed)
    x, y = map(torch.as_tensor, load_digits(return_X_y=True))
    order, model = torch.randperm(len(x)), build()
    x, y = x[order].float() / 16, y[order]
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    with tempfile.TemporaryDirectory() as folder:
        Plan((Split("train", batch, part),)).write(folder)
        with contextlib.closing(probe.install(folder, "script")):
            for rows in (each for _ in range(EPOCHS) for each in torch.randperm(TRAINING).split(batch)):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
                optimizer.step()
    return 100 * float((model.eval()(x[TRAINING:]).argmax(1) != y[TRAINING:]).float().mean())


def median(build, batch: int, part: int) -> str:
    errors = [error(build, seed, batch, part) for seed in range(SEEDS)]
    return f"{statistics.median(errors):.1f} ({min(errors):.1f}-{max(errors):.1f})"


if __name__ == "__main__":
    torch.set_num_threads(1)
    for build in (convolutional, dense):
        print(f"{build.__name__}: {median(build, BATCH, BATCH)}% wrong with the whole batch of {BATCH}", flush=True)
        for size in PARTS:
            print(f"  {size:2}: in parts {median(build, BATCH, size)}, lowered {median(build, size, size)}", flush=True)
