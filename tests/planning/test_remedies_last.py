"""A remedy that is no size lasts as a size does: into the next run, and with a checkpoint into another kernel."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

SET_UP = """
import copy, os, torch
from torch import nn
torch.manual_seed(0), torch.set_num_threads(1)
model = nn.Sequential(*[nn.Sequential(nn.Conv1d(4, 4, 1), nn.Tanh()) for _ in range(144)])
twin, x = copy.deepcopy(model), torch.randn(1, 4, 100_000)
def step(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
torch.optim.SGD(model.parameters(), 0.1)
"""
CELL = """
for epoch in range(3):
    assert not (epoch == 2 and os.path.exists("stop"))
    step(model)
"""
OPTIONS = "--ram-limit 200MB"  # far from both the 230 MB of activations and the 50 of a recomputed step


def recomputed(kernel):
    run = kernel.last_run()
    (change,) = (each for each in run["attempts"][-1]["changes"] if "recomputes" in each["name"])
    assert 0 < change["seconds"] < run["attempts"][-1]["seconds"] and " and cost up to " in run["report"]
    return run


def test_it_is_remembered(kernel):
    kernel.ok(SET_UP)
    kernel.guard("step(model)", OPTIONS)
    assert len(recomputed(kernel)["attempts"]) == 2
    kernel.guard("step(model)", OPTIONS)
    run = recomputed(kernel)
    assert len(run["attempts"]) == 1 and "--fresh" in run["report"]


def test_a_checkpoint_carries_it_into_another_kernel(kernel, new_kernel):
    options = f"{OPTIONS} --checkpoint-every 0 --checkpoint-dir drive"
    lost = new_kernel(cwd=kernel.cwd)
    lost.ok(SET_UP)
    kernel.write("stop", "")
    assert lost.guard(CELL, options, fails=True).error == "AssertionError"
    lost.process.kill()
    lost.manager.provisioner.process.wait()
    (kernel.cwd / "stop").unlink()
    kernel.ok(SET_UP)
    kernel.guard(CELL, options)
    (attempt,) = recomputed(kernel)["attempts"]
    assert attempt["resumed"] and attempt["steps"] == 1
    kernel.ok("for _ in range(3): step(twin)")
    kernel.ok("torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)")
