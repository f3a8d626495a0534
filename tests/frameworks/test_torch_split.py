import array
import collections
import copy
import dataclasses
import logging
import random
import re
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
from frameworks.torch_attempt import attempt, cell
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from colabguard.frameworks.torch.batches import Batch
from colabguard.frameworks.torch.watching import split_trial
from colabguard.frameworks.torch.watching.rehearsal import KeptCall
from colabguard.probe.tracebacks import is_ours
from colabguard.records import events
from colabguard.records.facts import Unsplittable
from colabguard.records.memory import Splitting
from colabguard.records.remedies import Recompute, Split

SPLIT = Split("train", 20, 6)


@pytest.fixture(autouse=True)
def seeded():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


class Net(nn.Module):
    """Two layers, and whatever forward() a test gives it."""

    def __init__(self, body=lambda self, x: self.b(self.a(x).tanh()), **more):
        super().__init__()
        self.a, self.b, self.body = nn.Linear(4, 8), nn.Linear(8, 4), body
        for name, value in more.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def train(model, batches, loss):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=len(batches) + 3)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        (value := loss(model, batch)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        losses.append(value.item())
    return losses


def compare(model, batches, loss, atol=1e-5, ceiling=SPLIT):
    """Train in parts and whole, and return what the first said."""
    twin = copy.deepcopy(model)
    with attempt(ceiling) as seen:
        losses = train(model, batches, loss)
    assert losses == pytest.approx(train(twin, batches, loss), rel=10 * atol)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=atol, rtol=1e-4)
    return seen


def assert_split(seen, fidelity="equivalent"):
    assert not seen.notes
    assert {change[-1] for change in seen.changes()} == {fidelity}


def rows():
    return [torch.randn(size, 4) for size in (20, 20, 20, 7, 3)]


def coupled(model, x):
    out = model(x)
    return nn.MSELoss()(out, x) + (out @ out.T).logsumexp(1).mean()


@pytest.mark.parametrize("part", [6, 2, 1])
def test_weights_match_with_a_loss_that_couples_samples(part):
    seen = compare(Net(), rows(), coupled, ceiling=Split("train", 20, part))
    assert seen.changes() == [("Net.forward", 20, part, "equivalent")]


@pytest.mark.parametrize("direct", [False, True])
def test_no_more_than_a_part_is_alive_at_once(direct):
    alive, most = weakref.WeakSet(), array.array("q", [0])  # of kinds that a second pass does not put back

    def body(self, x):
        hidden = self.a(x).tanh()
        alive.add(hidden.untyped_storage())
        most[0] = max(most[0], sum(storage.nbytes() for storage in alive))
        return self.b(hidden)

    model = Net(body)
    with attempt(Split("train", 600, 50)) as seen:
        (model.forward if direct else model)(torch.randn(600, 4)).sum().backward()
        with torch.no_grad():
            assert len(model(torch.randn(600, 4))) == 600
    assert most[0] == 50 * 8 * 4
    assert seen.changes() == [("Net.forward", 600, 50, "equivalent")]


def test_the_process_itself_stays_small():
    def memory(field):
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    def body(self, x):
        return (x[:, :1] * self.wide).tanh().tanh().tanh().mean(1)

    model, x = Net(body, wide=nn.Parameter(torch.randn(100_000))), torch.randn(256, 4)
    with attempt(Split("train", 256, 8)):
        model(x[:16]).sum().backward()  # imports
        Path("/proc/self/clear_refs").write_text("5")
        before = memory("VmRSS")
        model(x).sum().backward()
    assert memory("VmHWM") - before < 0.35 * (3 * 256 * 100_000 * 4)


def test_autocast():
    def loss(model, x):
        with torch.autocast("cpu"):
            out = model(x)
        assert out.dtype == torch.bfloat16
        return F.mse_loss(out.float(), x)

    assert_split(compare(Net(), rows(), loss, atol=2e-4))  # each part's gradient is rounded to bfloat16


def test_autocast_rounds_as_hand_written_accumulation_does():
    def loss(model, x):
        with torch.autocast("cpu"):
            return model(x).float().square().sum()

    model, batches = Net(), [torch.randn(20, 4) for _ in range(20)]
    twin = copy.deepcopy(model)
    with attempt(Split("train", 20, 5)) as seen:
        train(model, batches, loss)
    train(twin, batches, lambda model, x: sum(loss(model, part) for part in x.split(5)))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-5, rtol=1e-4)
    assert_split(seen)


def test_nested_arguments_and_results():
    def body(self, batch, *, scale, names):
        out = self.b(self.a(batch["x"] @ batch["shared"])) * scale * torch.tensor(names)[:, None]
        return {"pair": (out, out.T), "total": out.sum(), "hits": (out > 0).sum(), "none": None, "bias": self.b.bias}

    def loss(model, x):
        out = model({"x": x, "shared": torch.eye(4)}, scale=0.1, names=list(range(len(x))))
        assert out["hits"] == (out["pair"][0] > 0).sum() and out["none"] is None
        return (out["pair"][0] @ out["pair"][1]).mean() + out["total"] + out["bias"].sum()

    assert_split(compare(Net(body), [x for x in rows() if len(x) != 4], loss))


def test_a_mask_as_long_as_the_batch_is_not_cut():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    mask = nn.Transformer.generate_square_subsequent_mask(20)
    assert_split(compare(layer, [torch.randn(20, 20, 4)] * 2, lambda model, x: model(x, mask)[..., 0].mean()))


def test_several_models_and_one_called_twice():
    def loss(models, x):
        made = models[0](x)
        models[1].requires_grad_(False)
        fooled = models[1](made).mean()
        models[1].requires_grad_(True)
        return fooled + models[1](x).square().mean()

    assert_split(compare(nn.ModuleList([Net(), Net()]), rows(), loss))


def padded(size, pad):
    """Ids, a mask and labels; in a batch with padding, the first part has no label at all."""
    ids = torch.randint(3, 30, (size, 9))
    mask = torch.arange(9) < (torch.randint(2, 10, (size, 1)) if pad else torch.full((size, 1), 9))
    labels = ids.masked_fill(~mask, -100)
    labels[: 5 * pad] = -100
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}


@pytest.mark.parametrize("kind", ["mask", "class weights", "zero head"])
def test_a_models_own_mean_is_weighted_as_it_weights(kind):
    def body(self, input_ids, attention_mask, labels):
        logits = self.head(self.embed(input_ids)).transpose(1, 2)
        if kind == "mask":
            return (F.cross_entropy(logits, input_ids, reduction="none") * attention_mask).sum() / attention_mask.sum()
        return F.cross_entropy(logits, labels, torch.arange(30.0) if kind == "class weights" else None)

    model = Net(body, embed=nn.Embedding(30, 8), head=nn.Linear(8, 30, bias=False))
    if kind == "zero head":
        nn.init.zeros_(model.head.weight)
    batches = [padded(20, pad) for pad in (kind == "zero head", False, True, True, True)]
    assert_split(compare(model, batches, lambda model, batch: model(**batch)))


@pytest.mark.parametrize("task", ["causal", "masked", "classification", "checkpointed"])
def test_transformers_with_their_own_loss(task):
    import transformers

    batches = [padded(size, pad) for size, pad in ((20, False), (20, True), (20, True), (13, True))]
    if task in ("causal", "checkpointed"):
        calm = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 1, "eos_token_id": 2}
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=2, **calm)
        )
        if task == "checkpointed":
            model.gradient_checkpointing_enable()
    else:
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        config = transformers.BertConfig(vocab_size=30, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
        model = (transformers.BertForMaskedLM if task == "masked" else transformers.BertForSequenceClassification)(
            config
        )
    if task == "classification":
        batches = [{**batch, "labels": batch["input_ids"][:, 0] % 2} for batch in batches]

    def loss(model, batch):
        out = model(**batch)
        assert len(out.logits) == len(batch["labels"]) and out[0] is out["loss"] is out.loss
        return out.loss

    assert_split(compare(model, batches, loss))


@pytest.mark.parametrize(("part", "fidelity"), [(7, "approximate"), (2, "changed")])
def test_batchnorm_differs_by_the_size_of_a_part_and_updates_its_statistics_once(part, fidelity):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    twin, x = copy.deepcopy(model), torch.randn(21, 4) + 3
    with attempt(Split("train", 21, part)) as seen:
        model(x).square().sum().backward()
    twin(x)
    assert_split(seen, fidelity)
    assert model[1].num_batches_tracked == 1
    torch.testing.assert_close(model[1].running_mean, twin[1].running_mean)


@pytest.mark.parametrize(
    "noise",
    [
        lambda h: F.dropout(h),
        lambda h: h * torch.randn_like(h),
        lambda h: h * random.random(),
        lambda h: h * np.random.rand(),
    ],
    ids=["dropout", "normal", "python", "numpy"],
)
def test_noise_is_approximate_and_the_gradient_is_that_of_the_noise_drawn(noise):
    model = Net(lambda self, x: self.b(noise(self.a(x)).tanh()))
    twin, x, draws = copy.deepcopy(model), torch.randn(18, 4), []
    for net in (model, twin):
        torch.manual_seed(1)
        random.seed(1)
        np.random.seed(1)
        with attempt(SPLIT) as said:
            (net(x) if net is model else torch.cat([net(part) for part in x.split(6)])).square().sum().backward()
        draws.append((torch.rand(1), random.random(), said))
    torch.testing.assert_close(model.a.weight.grad, twin.a.weight.grad)
    assert draws[0][:2] == draws[1][:2]
    assert_split(draws[0][2], "approximate")


def keeps_a_penalty(self, x):
    self.penalty = self.a(x).mean()
    return self.b(self.a(x))


def keeps_a_mean(self, x):
    self.mean.add_(x.mean())
    return self.b(self.a(x)) + self.mean


def changes_its_input(self, x):
    return self.b(self.a(x.mul_(2)))


def hooked():
    model = Net()
    model.a.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: Net(lambda self, x: self.b(self.a(x - x.mean(0)))), "depends on the others"),
        (lambda: Net(lambda self, x: self.b(self.a(x + x.flip(0) * self.training))), "depends on the others"),
        (lambda: Net(lambda self, x: x + self.gate * x.mean(0), gate=nn.Parameter(torch.zeros(()))), "on the others"),
        (lambda: Net(lambda self, x: self.a(x) @ self.a(x).T), "shape of its result"),
        (lambda: Net(lambda self, x: self.a(x).std()), "neither a sum nor a known mean"),
        (lambda: Net(lambda self, x: self.a(x).view(20, 8)), "fails on a part"),
        (lambda: Net(keeps_a_penalty), "each call changes self.penalty"),
        (lambda: Net(keeps_a_mean, mean=torch.zeros(())), "each call changes self.mean"),
        (lambda: Net(changes_its_input), "arguments in place"),
        (hooked, "the hook on a"),
    ],
)
def test_a_model_that_cannot_be_split_runs_whole_and_says_why(make, why):
    seen = compare(make(), rows()[:3], lambda model, x: model(x.clone()).square().mean())
    (note,) = seen.notes
    assert note.startswith("Net.forward cannot be split") and why in note
    (fact,) = seen.facts
    assert isinstance(fact, Unsplittable) and why in fact.reason and not seen.changes()


def test_a_compiled_model_is_split_from_outside():
    torch.compiler.reset()
    assert_split(compare(Net(), rows()[:2], lambda model, x: coupled(torch.compile(model, backend="eager"), x)))


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    scale: float


class Plain:
    def __init__(self, x, scale):
        self.x, self.scale = x, scale


class Slotted:
    __slots__ = ("__private", "scale", "unset")

    def __init__(self, x, scale):
        self.__private, self.scale = x, scale

    x = property(lambda self: self.__private)


class Delegating(collections.UserDict):
    def __getattr__(self, name):
        return self.data[name]


RECORDS = {
    "dataclass": Frozen,
    "plain": Plain,
    "slotted": Slotted,
    "attrs": attrs.make_class("Attrs", ["x", "scale"], slots=True, frozen=True),
    "namedtuple": collections.namedtuple("Named", "x scale"),
    "namespace": lambda x, scale: types.SimpleNamespace(x=x, scale=scale),
    "mapping": lambda x, scale: Delegating(x=x, scale=scale),
}


@pytest.mark.parametrize("kind", RECORDS)
def test_a_record_is_taken_apart_as_an_argument_and_as_a_result(kind):
    def body(self, given):
        (sample,) = given["samples"]
        return RECORDS[kind](self.b(self.a(sample.x * sample.scale).tanh()), 2.0)

    def loss(model, x):
        out = model({"samples": [sample := RECORDS[kind](x, 0.5)]})
        assert sample.x is x and type(out) is type(sample)
        return out.x.square().mean() * out.scale

    assert_split(compare(Net(body), rows(), loss))
    with attempt() as watched:
        loss(Net(body), rows()[0])
    assert watched.knobs == {("Net.forward", "train", 20)}


@pytest.mark.parametrize("change", ["log.x.append(1.5)", "log.scale += 1", "log.scale = log.scale + x.sum()"])
def test_a_model_that_writes_into_an_argument_is_not_split(change):
    body = cell(f"def body(self, x, log):\n    {change}\n    return self.a(x)")["body"]
    logs, x = [Plain([], 0), Plain([], 0)], torch.ones(20, 4)
    with attempt(SPLIT) as seen:
        Net(body)(x, logs[0])
    Net(body)(x, logs[1])
    assert vars(logs[0]) == vars(logs[1]) and "arguments in place" in seen.notes[0]


# What forward() does, the name that the report gives, and what tells how often it was done.
EFFECTS = [
    ("norms.append(1)", "changes norms", "len(norms)"),
    ("global count; count += 1", "changes count", "count"),
    ("global fresh; fresh = globals().get('fresh', 0) + 1", "changes fresh", "fresh"),
    ("history['train'][0].append(1)", "changes history", "len(history['train'][0])"),
    ("meter.add()", "changes meter.count", "meter.count"),
    ("Meter.shared += 1", "changes Meter.shared", "Meter.shared"),
    ("tick()", "changes ticks", "tick() - 1"),
    ("remember()", "changes a default of remember()", "remember() - 1"),
    ("note(1)", "changes note", "len(norms)"),
    ("total.add_(1)", "changes total", "total.item()"),
    ("bins[0] += 1", "changes bins", "bins[0]"),
    ("print('pass')", "prints", "capsys.readouterr().out.count('pass')"),
    ("logging.warning('pass')", "prints", "len(caplog.records)"),
]
NOTEBOOK = """
norms, count, history, total, bins = [], 0, {{'train': ([],)}}, torch.zeros(()), np.zeros(2)
class Meter:
    __slots__, shared = ['count'], 0
    def add(self): self.count += 1
meter, note = Meter(), norms.append
meter.count = 0
def counter(ticks=0):
    def tick():
        nonlocal ticks
        return (ticks := ticks + 1)
    return tick
tick = counter()
def remember(seen=[]):
    seen.append(1)
    return len(seen)
class Block(torch.nn.Linear):
    def forward(self, x):
        {}
        return super().forward(x).tanh()
"""


def notebook(effect, **names):
    return cell(NOTEBOOK.format(effect), torch=torch, np=np, logging=logging, __name__="__main__", **names)


@pytest.mark.parametrize(("effect", "named", "times"), EFFECTS)
def test_a_side_effect_happens_once_for_each_part_and_is_reported(effect, named, times, capsys, caplog):
    names = notebook(effect, capsys=capsys, caplog=caplog)
    model = names["Block"](4, 4)
    with attempt(SPLIT) as seen:
        train(model, rows()[:2], coupled)
    assert eval(times, names) == 2 * 4
    (change,) = seen.changed
    assert change.fidelity == "changed" and f"Block.forward {named} for each part" in change.reason


@pytest.mark.parametrize(("effect", "_", "times"), EFFECTS)
def test_recomputing_repeats_no_side_effect(effect, _, times, capsys, caplog):
    names = notebook(effect, capsys=capsys, caplog=caplog)
    with attempt(Recompute(("Sequential",))) as seen:
        train(nn.Sequential(nn.Linear(4, 4), names["Block"](4, 4), nn.Linear(4, 4)), rows()[:2], coupled)
    assert eval(times, names) == 2 and seen.events(events.Spent)


@pytest.mark.parametrize(
    ("effect", "fidelity"),
    [
        ("global count; count = len(x)", "changed"),
        ("x = x * self.bias; x.register_hook(norms.append)", "changed"),
        ("global count; count = 1", "equivalent"),
        ("history.setdefault(x.shape[1], torch.ones(4))", "equivalent"),
    ],
    ids=["a size", "a gradient", "a flag", "a cache"],
)
def test_what_forward_notes_outside_counts_only_if_it_would_differ(effect, fidelity):
    with attempt(SPLIT) as seen:
        train(notebook(effect)["Block"](4, 4), rows()[:1], coupled)
    assert_split(seen, fidelity)


def test_a_side_effect_that_the_checks_samples_miss_is_still_reported():
    model, x = notebook("norms.extend(x[x > 50].tolist())")["Block"](4, 4), torch.randn(20, 4)
    x[10, 1] = 99
    with attempt(SPLIT) as seen:
        model(x)
    assert [each.fidelity for each in seen.changed] == ["equivalent", "changed"]


def test_state_deep_in_an_attribute_is_left_as_written():
    model = Net(lambda self, x: self.kept.x["norms"][0].append(len(x)) or self.a(x), kept=Plain({"norms": [[]]}, 0))
    with attempt(SPLIT) as seen:
        model(torch.ones(20, 4))
    assert model.kept.x == {"norms": [[20]]} and "each call changes self.kept.x" in seen.notes[0]


def test_a_model_that_writes_a_file_writes_it_once(tmp_path):
    model = notebook("with open(path, 'a') as file: file.write('x')", path=tmp_path / "log")["Block"](4, 4)
    with attempt(SPLIT) as seen:
        model(torch.ones(20, 4))
    assert (tmp_path / "log").read_text() == "x" and "writes a file" in seen.notes[0]


def test_a_generator_of_the_users_gives_the_backward_pass_the_same_noise():
    def gradient(run):
        names = notebook("x = x * noise.random()", noise=np.random.default_rng(0))
        torch.manual_seed(0)
        run(model := names["Block"](4, 4), torch.randn(18, 4)).square().sum().backward()
        return model.weight.grad, names["noise"].random()

    with attempt(SPLIT) as seen:
        split = gradient(lambda model, x: model(x))
    torch.testing.assert_close(split, gradient(lambda model, x: torch.cat([model(part) for part in x.split(6)])))
    assert_split(seen, "approximate")


def test_a_second_pass_neither_repeats_a_warning_nor_mutes_another_thread(capsys):
    def body(self, x):
        warnings.warn("once", stacklevel=1)
        passes[0] += 1
        (thread := threading.Thread(target=print, args=["heard"])).start()
        thread.join()
        return self.b(self.a(x).tanh())

    passes = array.array("q", [0])
    with warnings.catch_warnings(record=True) as shown, attempt(SPLIT):
        warnings.simplefilter("default")
        train(Net(body), rows()[:2], coupled)
    assert [str(each.message) for each in shown] == ["once"] and capsys.readouterr().out.count("heard") == passes[0]


class WithLoss(nn.Module):
    def __init__(self, loss, run=lambda net, x: net(x)):
        super().__init__()
        self.net, self.loss, self.run = Net(), loss, run

    def forward(self, x):
        return self.loss(self.run(self.net, x))


def in_batch(out):
    return (out @ out.T).logsumexp(1).mean()


def test_a_model_is_split_whatever_its_class_is_called():
    seen = compare(WithLoss(lambda out: out.square().mean()), rows(), lambda model, x: model(x))
    assert seen.changes() == [("WithLoss.forward", 20, 6, "equivalent")] and not seen.notes


@pytest.mark.parametrize("views", [1, 2])
def test_the_model_inside_one_that_is_refused_is_split_in_its_place(views):
    model = WithLoss(in_batch, lambda net, x: net(x.repeat(views, 1)))
    seen = compare(model, rows(), lambda model, x: model(x))
    assert seen.changes() == [("Net.forward", 20 * views, 6 * views, "equivalent")]
    assert seen.notes[0].startswith("WithLoss.forward cannot be split")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_inside_the_users_own_checkpoint_is_not_descended_to(reentrant):
    def run(net, x):
        return checkpoint(net, x.clone().requires_grad_(), use_reentrant=reentrant)

    assert not compare(WithLoss(in_batch, run), rows()[:2], lambda model, x: model(x)).changes()


def test_the_model_inside_distributed_data_parallel_is_split(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with attempt(SPLIT) as seen:
            train(nn.parallel.DistributedDataParallel(Net()), rows(), coupled)
    finally:
        torch.distributed.destroy_process_group()
    assert seen.changes() == [("Net.forward", 20, 6, "equivalent")] and not seen.notes and not seen.facts


def test_parts_and_recomputing_work_together():
    model = nn.Sequential(*(each for _ in range(5) for each in (nn.Linear(4, 4), nn.Tanh())))
    twin, batches = copy.deepcopy(model), rows()
    with attempt(Recompute(("Sequential",)), SPLIT) as seen:
        train(model, batches, coupled)
    train(twin, batches, coupled)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-5, rtol=1e-4)
    assert len(seen.changed) == 2 and not seen.notes


def test_another_threads_call_is_split_unless_a_running_model_makes_it():
    def in_a_thread(net, x):
        with ThreadPoolExecutor() as pool:
            return pool.submit(net, x).result()

    with attempt(SPLIT) as seen:
        in_a_thread(nn.Linear(4, 4), torch.ones(20, 4))
        WithLoss(in_batch, in_a_thread)(torch.randn(20, 4))
    assert [name for name, *_ in seen.changes()] == ["Linear.forward"]


@pytest.mark.parametrize("remedies", [(), (SPLIT,), (Recompute(("Sequential",)),)], ids=["watching", "split", "again"])
def test_a_mistake_in_a_models_call_stays_the_users(remedies):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    for mistake in (lambda: model([1]), model, lambda: model.forward(), lambda: model.train(1), lambda: model.typo):
        with attempt(*remedies), pytest.raises((TypeError, ValueError, AttributeError)) as caught:
            mistake()
        assert not is_ours(caught.value)


class Recurrent(nn.Module):
    """A language model as the tutorials write it: its state goes in and out, and its rows are flattened."""

    def __init__(self, kind, batch_first):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(8, 9)
        self.rnn = kind(4, 8, num_layers=2, batch_first=batch_first)

    def forward(self, tokens, state=None):
        outputs, state = self.rnn(self.embed(tokens), state)
        return self.head(outputs).flatten(0, 1), state


@pytest.mark.parametrize("length", [7, 20], ids=["short", "as long as the batch is large"])
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_state_is_carried_between_steps(kind, batch_first, length):
    batches = list(torch.randint(9, (4, 20, length) if batch_first else (4, length, 20)))
    states = {}

    def loss(model, tokens):
        logits, state = model(tokens, states.get(model))
        states[model] = state.detach() if kind is nn.GRU else tuple(each.detach() for each in state)
        return F.cross_entropy(logits, tokens.flatten())

    assert_split(compare(Recurrent(kind, batch_first), batches, loss, ceiling=Split("train", 20, 3)))


@pytest.mark.parametrize("scale", [1e-4, 0], ids=["nearly alike", "alike"])
@pytest.mark.parametrize("batch_first", [True, False])
def test_the_rows_of_an_untrained_model_keep_their_order(batch_first, scale):
    model = Recurrent(nn.GRU, batch_first)
    model.head = nn.Sequential(model.head, nn.LogSoftmax(-1))
    for each in model.head.parameters():
        each.data *= scale
    batches = list(torch.randint(9, (2, 20, 7) if batch_first else (2, 7, 20)))
    assert_split(compare(model, batches, lambda model, tokens: F.nll_loss(model(tokens)[0], tokens.flatten())))


def test_a_large_offset_does_not_hide_that_samples_are_mixed():
    model = Net(lambda self, x: 1e3 + self.b(self.a(x)) - 0.1 * self.b(self.a(x)).mean(0))
    with attempt(SPLIT) as seen, torch.no_grad():
        model(torch.randn(20, 4))
    assert not seen.changes()


def test_state_that_the_model_keeps_is_split_in_its_recurrent_layer():
    def carries(self, x):
        outputs, state = self.rnn(x, self.state)
        self.state = state.detach()
        return self.a(outputs)

    model = Net(carries, rnn=nn.GRU(4, 4, batch_first=True), state=torch.zeros(1, 20, 4))
    seen = compare(model, list(torch.randn(3, 20, 5, 4)), lambda model, x: model(x).square().mean())
    assert seen.changes() == [("GRU.forward", 20, 6, "equivalent")]


def test_a_loss_over_unpadded_labels_is_not_checked_at_every_step():
    sizes = array.array("i")  # which no second pass puts back

    def own_loss(self, x, labels):
        sizes.append(len(x))
        return F.cross_entropy(self.a(x), labels.clamp(max=7))

    batches = [(torch.randn(24, 4), torch.randint(1, 8, (24,))) for _ in range(16)]
    batches[-2][1][:5] = -100
    checks = []

    def loss(model, batch):
        before, value = len(sizes), model(*batch)
        checks.append(any(size < 6 for size in sizes[before:]))
        return value

    assert_split(compare(Net(own_loss), batches, loss))
    assert checks[14] and sum(checks[8:14]) <= 2


def test_only_the_model_and_the_calls_that_did_not_fit_are_split():
    sizes = array.array("i")
    model = Net(lambda self, x: sizes.append(len(x)) or self.a(x))
    other = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    with attempt(Split("train", 20, 12, ("Net/76",), above=20 * 4)) as seen:
        other(torch.randn(20, 3, 4)), model(torch.randn(20, 4))
        assert list(sizes) == [20] and not seen.changes()
        model(torch.randn(20, 3, 4))
    assert list(sizes[-2:]) == [8, 12] and seen.changes() == [("Net.forward", 20, 12, "equivalent")]


def wrapped(body):
    return Net(body, inner=nn.Sequential(nn.Linear(4, 500), nn.Tanh(), nn.Dropout(), nn.Linear(500, 4)))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (Net, Splitting()),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), Splitting(normalises=True)),
        (
            lambda: Net(lambda self, x: self.a(x - x.mean(0))),
            Splitting("its result for one sample depends on the others"),
        ),
        (lambda: wrapped(lambda self, x: self.inner(x) @ self.inner(x).T), Splitting(random=True)),
        (lambda: wrapped(lambda self, x: self.inner(x.view(20, 4))), None),
    ],
    ids=["plain", "normalising", "mixing", "mixing outside an inner model", "needing the whole batch"],
)
def test_a_split_is_tried_on_a_few_samples_and_leaves_no_trace(make, expected):
    model = make()
    kept = KeptCall(model, Batch((torch.randn(20, 4),), {}, model), None)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = split_trial.of([kept])
    assert (found and dataclasses.replace(found, share=round(found.share, 1))) == expected
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, atol=0, rtol=0)
