import copy
import io
import signal
import subprocess
import sys

import pytest
import torch
from frameworks.torch_attempt import attempt, cell
from torch import nn

from colabguard.frameworks.torch.remedies import heap
from colabguard.probe import Gauge
from colabguard.records import events
from colabguard.records.remedies import Split

X = torch.ones(6, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU())

    def forward(self, x):
        return self.layers(x)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        self.inner = torch.optim.SGD(parameters, lr)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()


class Subclass(torch.optim.SGD):
    def step(self):
        super().step()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, Wrapper, Subclass])
def test_each_step_counts_once(kind):
    optimizer = kind(Net().parameters(), 0.1)  # from an earlier cell
    with attempt() as seen:
        for _ in range(3):
            optimizer.step()
    optimizer.step()
    assert seen.gauges[Gauge.STEPS] == 3 and not seen.notes


def test_the_first_forward_pass_offers_a_split():
    model, plain = Net(), nn.Module._call_impl
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attempt() as seen:
        for _ in range(2):
            nn.MSELoss()(model(X), X).backward()
            optimizer.step()
            assert nn.Module._call_impl is plain
    assert [(knob.kind, knob.name, knob.value) for knob in seen.found] == [("split", "Net.forward", 6)]


def test_freed_memory_that_the_heap_keeps_is_measured():
    pieces = [b"x" * 50_000 for _ in range(4000)]
    before = heap.spare()
    del pieces[::2]
    assert heap.spare() - before == pytest.approx(100e6, rel=0.1)


def test_evaluation_with_gradients_is_seen_after_training():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attempt() as seen:
        model(X)
        optimizer.step()
        model.eval()
        with torch.no_grad():
            model(X)
        assert not seen.gauges[Gauge.EVAL_WITH_GRAD]
        model(X)
        assert seen.gauges[Gauge.EVAL_WITH_GRAD]
        model.train()(X)
        assert not seen.gauges[Gauge.EVAL_WITH_GRAD]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("plan", [(), (Split("train", 6, 2),)], ids=["watching", "splitting"])
def test_scripting_tracing_and_copying_work_as_ever(plan):
    model = Net()
    expected, text = model(X), repr(model)
    with attempt(*plan) as seen:
        model.kept = model.forward
        torch.save(model, saved := io.BytesIO())
        del model.kept
        makers = (torch.jit.script, lambda net: torch.jit.trace(net, X), torch.fx.symbolic_trace, copy.deepcopy)
        for make in makers:
            assert torch.allclose(make(model)(X), expected)
        assert repr(model) == text and b"colabguard" not in saved.getvalue()
    assert not seen.notes


@pytest.mark.parametrize("how", ["module", "in place", "function"])
def test_torch_compile_sees_the_same_graphs(how):
    def graphs():
        torch.compiler.reset()
        found, model = [], Net()

        def backend(graph, _):
            found.append(len(graph.graph.nodes))
            return graph.forward

        yield found
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if how == "in place":
            model.compile(backend=backend)
        elif how == "module":
            model = torch.compile(model, backend=backend, fullgraph=True)
        else:
            model = torch.compile(lambda x, net=model: net(x), backend=backend, fullgraph=True)
        for _ in range(2):
            model(X).sum().backward()
            optimizer.step()

    (expected,) = graphs()
    guarded = graphs()
    found = next(guarded)
    with attempt() as seen:
        list(guarded)
    assert found == expected != [] and seen.gauges[Gauge.STEPS] == 2


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_torch_compile_does_not_trace_the_search_for_a_leak():
    source = """if True:
        @torch.compile(backend="eager")
        def step(x):
            x = x * 2
            signal.raise_signal(signal.SIGUSR1)
            return x.sum()
        for _ in range(3):
            losses.append(step(torch.ones(2, requires_grad=True)))
    """

    def frames_traced(handler):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        previous = signal.signal(signal.SIGUSR1, handler)
        try:
            cell(source, torch=torch, signal=signal, losses=[], __name__="__main__")
        finally:
            signal.signal(signal.SIGUSR1, previous)
        return torch._dynamo.utils.counters["frames"]["total"]

    expected = frames_traced(signal.SIG_IGN)
    with attempt() as seen:
        assert frames_traced(seen.probe.report_growth) == expected > 0
    assert "losses" in seen.events(events.Growing)[-1].names


def test_the_hooks_import_no_more_of_torch():
    script = """if True:
        import sys, torch
        from frameworks.torch_attempt import attempt
        from colabguard.records.remedies import Split
        before = set(sys.modules)
        for plan in [(), (Split("train", 6, 2),)]:
            with attempt(*plan) as seen:
                pass
            assert not seen.notes
        assert not [name for name in set(sys.modules) - before if name.startswith("torch")]
    """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=__file__.rsplit("/", 2)[0])
