"""A step in RAM is measured in a fork before it can be killed. The card's side is in tests/card/test_measure.py."""

import copy
import os
import random
import traceback
import types
import weakref

import pytest
import torch
from frameworks.torch_attempt import Attempt, cell
from torch import nn
from torch.utils.data import DataLoader

from colabguard.frameworks.torch.batches import Batch
from colabguard.frameworks.torch.watching import optimizers
from colabguard.frameworks.torch.watching.rehearsal import KeptCall, Rehearsal
from colabguard.frameworks.torch.watching.tally import Tally
from colabguard.probe import Gauge
from colabguard.probe.tracebacks import hide_our_frames
from colabguard.records import events
from colabguard.records.plan import Plan
from colabguard.records.units import GB, MB

NOISY = """
seen, calls = [], 0
class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 2000), nn.BatchNorm1d(2000), nn.Dropout(), nn.Linear(2000, 2))
        self.count = 0
    def forward(self, x):
        global calls
        calls, self.count = calls + 1, self.count + 1
        seen.append(random.random())
        print("forward")
        if path:
            with open(path, "a") as file:
                file.write("x")
        return self.layers(x)
model = Noisy()
"""


def measured(source, limit=500 * MB, **names):
    # As in the kernel: what this process holds already, after any number of other tests, does not count.
    with Attempt.of(Plan(ram_limit=limit, supervisor=os.getpid())) as seen:
        cell(source, torch=torch, nn=nn, **names)
    assert not seen.notes
    return [event.step for event in seen.events(events.Measured)]


def test_the_peak_that_two_and_three_samples_predict_is_the_real_one():
    layers = [each for _ in range(4) for each in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))]
    model, x = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 32 * 32, 4000)), torch.randn(48, 8, 32, 32)
    profile = Rehearsal([KeptCall(model, Batch((x,), {}), None)], {}).profile()
    with Tally("cpu") as real:
        result = model(x)
        nn.functional.cross_entropy(result, torch.zeros(48, dtype=int)).backward()
    predicted = max(line.at(48) + line.gradients for line in profile.peaks)
    assert 0 < predicted == pytest.approx(max(moment.alive for moment in real.moments), rel=0.02)


def test_a_rehearsal_leaves_no_trace(capsys):
    names = cell(NOISY, nn=nn, random=random, path=None)
    model, x = names["model"], torch.randn(16, 8)
    model(x).sum().backward()
    model.layers[0].weight.register_hook(names["seen"].append)
    state, gradients = (
        copy.deepcopy(model.state_dict()),
        [(each.grad, each.grad.clone()) for each in model.parameters()],
    )
    randoms = torch.get_rng_state(), random.getstate()
    rehearsal = Rehearsal([KeptCall(model, Batch((x,), {}), None)], {})
    assert rehearsal.profile() and not rehearsal.repeatable
    assert (names["calls"], model.count, len(names["seen"]), capsys.readouterr().out) == (1, 1, 1, "forward\n")
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert all(
        p.grad is grad and torch.equal(grad, was) for p, (grad, was) in zip(model.parameters(), gradients, strict=True)
    )
    assert torch.equal(torch.get_rng_state(), randoms[0]) and random.getstate() == randoms[1]


def test_a_model_that_writes_a_file_is_not_run_again(tmp_path):
    model = cell(NOISY, nn=nn, random=random, path=tmp_path / "log")["model"]
    (step,) = measured("model(torch.ones(4096, 8))", model=model)
    assert (tmp_path / "log").read_text() == "x" and step.plain is None and step.gradients > 0


def test_our_hidden_frames_keep_no_input_of_a_layer_that_failed():
    class Short(nn.Linear):
        def forward(self, x):
            inputs.append(weakref.ref(x))
            raise MemoryError

    inputs = []
    with Attempt.of(Plan()), pytest.raises(MemoryError) as caught:
        cell("model(torch.ones(4, 8))", torch=torch, model=nn.Sequential(nn.Linear(8, 8), Short(8, 8)))
    error = caught.value
    del caught
    hide_our_frames(error)
    traceback.clear_frames(error.__traceback__)
    assert [each() for each in inputs] == [None]


def test_an_output_that_a_variable_holds_through_the_backward_pass_counts():
    def per_sample(source):
        (step,) = measured(source, model=nn.Linear(8, 4000), x=torch.ones(4096, 8))
        return max(line.each for line in step.plain.peaks)

    held = per_sample("logits = model(x)\nlogits.sum().backward()")
    assert held - per_sample("model(x).sum().backward()") == 4 * 4000


def test_the_layers_of_a_forward_that_is_called_directly_are_neither_a_step_nor_unused_graphs():
    model, suspects = nn.Sequential(nn.Linear(8, 4000), nn.Linear(4000, 8), nn.Conv1d(1, 1, 1)), []
    with Attempt.of(Plan(ram_limit=500 * MB, supervisor=os.getpid())) as seen:
        model[1].weight.register_hook(lambda _: suspects.append(seen.gauges[Gauge.UNUSED_GRAPH]))
        model[2].bias.register_hook(lambda _: suspects.append(seen.gauges[Gauge.UNUSED_GRAPH]))
        cell("model.forward(x).sum().backward()", model=model, x=torch.ones(4096, 1, 8))
    assert suspects == [0, 0] and not seen.events(events.Measured)


def test_a_batch_in_a_record_is_measured():
    class Wide(nn.Linear):
        def forward(self, sample):
            return super().forward(sample.x)

    (step,) = measured("model(sample)", model=Wide(8, 4000), sample=types.SimpleNamespace(x=torch.ones(4096, 8)))
    assert (step.samples, step.output) == (4096, 4 * 4000)


def test_a_step_far_below_the_limit_is_not_measured():
    assert not measured("nn.Linear(8, 2000)(torch.ones(4096, 8))", limit=8 * GB)


@pytest.mark.parametrize("shape", [(8, 512, 8), (512, 8, 8)])
def test_attention_is_measured_before_its_scores_exist(shape):
    class SelfAttention(nn.Linear):
        def forward(self, x):
            return x.sum() * self.weight  # so that only the look before it can have seen a risk

    model = nn.Sequential(nn.Identity(), SelfAttention(8, 8))
    model[0].forward = lambda x: x.reshape(shape)
    assert measured("model(torch.ones(8, 512, 8))", model=model)
    assert not measured("model(torch.ones(8, 512, 8))", model=nn.Linear(8, 8))


def test_state_that_is_not_allocated_yet_counts():
    source = "optimizer = torch.optim.Adam(model.parameters())\nmodel(torch.ones(4096, 8))"
    (step,) = measured(source, model=nn.Linear(8, 4000, bias=False))
    assert (step.optimizer, step.state, step.gradients, step.samples) == ("Adam", 256_000, 128_000, 4096)


@pytest.mark.parametrize(
    ("kind", "options", "state", "temporaries"),
    [("SGD", {}, 0, 0), ("SGD", {"momentum": 0.9}, 20, 0), ("AdamW", {"foreach": True}, 40, 20), ("Adam", {}, 40, 3)],
)
def test_an_optimizers_needs_are_learned_without_stepping_it(kind, options, state, temporaries):
    parameters = [nn.Parameter(torch.ones(1000)) for _ in range(20)]
    optimizer = getattr(torch.optim, kind)(parameters, 0.1, **options)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for each in parameters:
        each.grad = torch.ones(1000)
    needs = optimizers.needs([optimizer], "cpu")
    assert (needs.state / 4000, needs.temporaries / 4000) == pytest.approx((state, temporaries), abs=1.1)
    assert not optimizer.state and parameters[0].eq(1).all() and schedule.last_epoch == 0


def test_variable_lengths_are_measured_at_the_longest():
    data = [torch.zeros(length, dtype=int) for length in [*range(10, 26), 100]]
    loader = DataLoader(data, 16, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True))
    model = nn.Sequential(nn.Embedding(1, 8), nn.Linear(8, 30_000))
    (step,) = measured("model(next(iter(loader)))", model=model, loader=loader)
    assert (step.shape, step.longest, step.output) == ((16, 25), 100, 100 * 30_000 * 4)


def test_a_model_that_cannot_be_measured_runs_as_ever():
    class Odd(nn.Sequential):
        def parameters(self):
            return []

    for model in (Odd(nn.Linear(8, 4000)), nn.Sequential(nn.LazyLinear(4000))):
        measured("model(torch.ones(4096, 8)).sum().backward()", model=model)
        assert model[0].bias.grad.eq(4096).all()
