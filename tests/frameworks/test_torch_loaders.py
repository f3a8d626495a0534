import copy
import ctypes
import functools
import pickle
import sys

import pytest
import torch
from frameworks.torch_attempt import attempt, cell
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from colabguard.frameworks.torch import fit_object, resize
from colabguard.probe import Gauge
from colabguard.records import Knob, Origin, events
from colabguard.records.facts import TrainerAccumulates
from colabguard.records.remedies import Ceiling

SAMPLES = list(range(64))
SMALLER = Ceiling("batch", ("train", "either"), 32, 8)
NO_WORKERS = Ceiling("workers", ("train", "eval", "either"), 2, 0)
run = functools.partial(cell, **{name: getattr(data, name) for name in data.__all__}, ds=SAMPLES, test_set=SAMPLES)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("loader = DataLoader(ds, 32)", {"loader": "either"}),
        ("loader = DataLoader(ds, 32, shuffle=True)", {"loader": "train"}),
        ("loader = DataLoader(ds, 32, sampler=DistributedSampler(ds, 2, 0))", {"loader": "train"}),
        ("val_loader = DataLoader(\n    ds, 32, shuffle=True)", {"val_loader": "eval"}),
        ("loader = DataLoader(test_set, 32)", {"loader": "eval"}),
        ("def evaluate():\n    for _ in DataLoader(ds, 32): pass\nevaluate()", {"DataLoader": "eval"}),
        ("def train_and_test():\n    it = DataLoader(ds, 32)\ntrain_and_test()", {"it": "either"}),
        (
            "dls = {'train': DataLoader(ds, 32),\n       'val': DataLoader(ds, 32)}",
            {"dls['train']": "train", "dls['val']": "eval"},
        ),
        (
            "def both():\n    return (DataLoader(ds, 32),\n        DataLoader(ds, 32))\ntrain_dl, test_dl = both()",
            {"train_dl": "train", "test_dl": "eval"},
        ),
    ],
)
def test_a_loader_gets_the_users_name_and_its_phase(source, expected):
    with attempt() as seen:
        run(source)
    knobs = [knob for knob in seen.found if knob.kind == "batch"]
    assert {knob.name.removesuffix(".batch_size"): knob.phase for knob in knobs} == expected
    assert all(knob.place.startswith("line ") and knob.origin == Origin.SINK for knob in knobs)


def test_only_the_failed_phase_is_lowered_and_len_is_right_at_once():
    with attempt(SMALLER) as seen:
        made = run("train_loader = DataLoader(ds, 32)\nsteps = len(train_loader)\nval_loader = DataLoader(ds, 32)")
    assert (made["steps"], made["train_loader"].batch_size, len(made["val_loader"])) == (8, 8, 2)
    assert seen.changes() == [("train_loader.batch_size", 32, 8, "changed")]


@pytest.mark.parametrize(
    ("options", "reading", "fidelity"),
    [
        ("32", "list(test_loader)", "equivalent"),
        ("32", "batches = iter(test_loader)\nfor _ in range(len(test_loader)): next(batches)", "equivalent"),
        ("32", "next(iter(test_loader))", "changed"),
        ("32", "batches = iter(test_loader)\nnext(batches)", "changed"),
        ("32, drop_last=True", "list(test_loader)", "equivalent"),
        ("30, shuffle=True, drop_last=True", "list(test_loader)", "equivalent"),
        ("32, shuffle=True, drop_last=True", "list(test_loader)", "equivalent"),
        ("30, drop_last=True", "list(test_loader)", "equivalent"),
    ],
)
def test_a_smaller_evaluation_batch_is_equivalent_only_over_the_same_samples(options, reading, fidelity):
    with attempt(Ceiling("batch", ("eval",), 32, 10), Ceiling("batch", ("eval",), 30, 10)) as seen:
        kept = run(f"test_loader = DataLoader(ds, {options})\n{reading}")
    assert kept["test_loader"].batch_size == 10 and seen.changed[-1].fidelity == fidelity
    assert "a sum over batches" in seen.notes[0]


@pytest.mark.parametrize("name", ["test_loader", "loader"])
@pytest.mark.parametrize(("written", "rows"), [(32, 64), (28, 56)])
def test_a_prediction_with_drop_last_keeps_its_rows(name, written, rows):
    with attempt(Ceiling("batch", ("eval", "either"), written, 10)), torch.no_grad():
        batches = run(f"{name} = DataLoader(ds, {written}, drop_last=True)\nbatches = list({name})")["batches"]
    assert (len(batches[0]), torch.cat(batches).tolist()) == (10, SAMPLES[:rows])


@pytest.mark.parametrize("workers", [2, 0], ids=["at the sink", "none already"])
def test_no_workers_drops_the_options_that_need_them(workers):
    options = {"prefetch_factor": 4, "persistent_workers": True, "multiprocessing_context": "fork", "timeout": 5}
    with attempt(NO_WORKERS) as seen:
        loader = run("loader = DataLoader(ds, 32, num_workers=n, **options)", n=workers, options=options)["loader"]
        assert len(list(loader)) == 2
        assert seen.active() == {"loader.batch_size": 32, "loader.num_workers": workers}
    assert (loader.num_workers, loader.prefetch_factor, loader.persistent_workers) == (0, None, False)


def test_the_users_own_mistake_is_still_raised():
    with attempt(), pytest.raises(ValueError, match="prefetch_factor"):
        DataLoader(SAMPLES, prefetch_factor=4)


def test_an_existing_loader_is_lowered_in_place_once_and_carries_nothing_of_ours():
    loader = DataLoader(SAMPLES, 32, num_workers=2, persistent_workers=True)
    list(loader)
    workers, attributes = loader._iterator._workers, set(vars(loader))
    with attempt(SMALLER, Ceiling("batch", ("train",), 8, 2), NO_WORKERS) as seen:
        assert fit_object(loader, "loaders['train']", seen.probe)
        assert fit_object(loader.batch_sampler, "sampler", seen.probe)
        assert not fit_object(SAMPLES, "samples", seen.probe)
        assert [len(batch) for batch in loader] == [8] * 8
        assert b"colabguard" not in pickle.dumps(loader)
    assert set(vars(loader)) == attributes and not any(worker.is_alive() for worker in workers)
    assert [change[0] for change in seen.changes()] == ["loaders['train'].batch_size", "loaders['train'].num_workers"]


def test_a_sampler_met_before_its_loader_is_lowered_once():
    loader = DataLoader(SAMPLES, 32)
    with attempt(SMALLER) as seen:
        fit_object(loader.batch_sampler, "sampler", seen.probe)
        fit_object(loader, "loader", seen.probe)
    assert loader.batch_size == 8 and len(seen.changes()) == 1


def test_a_loader_first_met_when_iterated_is_fitted_there():
    loader = DataLoader(SAMPLES, 32)
    with attempt(SMALLER) as seen:
        assert run("size = len(next(iter(old)))", old=copy.deepcopy(loader))["size"] == 8
    assert seen.changes() == [("old.batch_size", 32, 8, "changed")]


class Lazy:
    def __init__(self, batch_size):
        self.batch_size = batch_size

    def __iter__(self):
        return (SAMPLES[start : start + self.batch_size] for start in range(0, 64, self.batch_size))


class Listed(Lazy):
    def __init__(self, batch_size):
        super().__init__(batch_size)
        self.batches = list(super().__iter__())

    def __iter__(self):
        return iter(self.batches)


class Counted(Lazy):
    def __len__(self):
        return 2


@pytest.mark.parametrize(
    ("sampler", "size"),
    [(BatchSampler(SequentialSampler(SAMPLES), 32, False), 8), (Lazy(32), 8), (Listed(32), 32), (Counted(32), 32)],
)
def test_batch_samplers_are_lowered_unless_their_batches_are_fixed(sampler, size):
    with attempt(SMALLER) as seen:
        loader = run("loader = DataLoader(ds, batch_sampler=sampler)", sampler=sampler)["loader"]
    assert {len(batch) for batch in loader} == {size} == {sampler.batch_size}
    assert seen.changes() == [("loader.batch_sampler.batch_size", 32, 8, "changed")] * (size == 8)
    assert any("cannot be lowered" in note for note in seen.notes) == (size == 32)


def test_a_sampler_of_one_batch_that_keeps_its_arguments_is_lowered():
    loader = DataLoader(range(32), 32)
    loader.batch_sampler.saved_arguments = (loader.sampler, 32, False)  # as Lightning leaves it
    with attempt(SMALLER):
        assert [len(batch) for batch in loader] == [8] * 4


def test_fewer_workers_on_an_iterable_dataset_is_approximate():
    with attempt(NO_WORKERS) as seen:
        run("loader = DataLoader(ChainDataset([]), num_workers=2)")
    assert seen.changes() == [("loader.num_workers", 2, 0, "approximate")]


def test_a_trainer_that_accumulates_resizes_its_own_loader():
    with attempt(SMALLER, Ceiling("batch", ("eval",), 32, 16), facts=(TrainerAccumulates(),)) as seen:
        made = run("loader = DataLoader(ds, 32)\nval_loader = DataLoader(ds, 32)")
        assert (made["loader"].batch_size, made["val_loader"].batch_size) == (32, 16)
        assert resize(made["loader"], 4, Knob("batch", "train", 32, "args.size", "", Origin.SINK))
        assert len(next(iter(made["loader"]))) == 4
        assert seen.active()["args.size"] == 32


def test_gauges_follow_the_training_pass_through_an_evaluation():
    with attempt(SMALLER) as seen:
        made = run("train_loader = DataLoader(ds, 32)\nval_loader = DataLoader(ds, 16)")
        for _ in range(2):
            for position, _ in enumerate(made["train_loader"], 1):
                for _ in made["val_loader"]:
                    assert seen.active()["val_loader.batch_size"] == 16
                assert seen.active()["train_loader.batch_size"] == 32
                assert seen.gauges[Gauge.POSITION] == position
        assert [seen.gauges[each] for each in (Gauge.PASSES, Gauge.LENGTH, Gauge.BATCHES)] == [2, 8, 2 * 8 * 5]


def test_waiting_is_shown_while_it_lasts():
    with attempt() as seen:
        (since,) = DataLoader([0], collate_fn=lambda _: seen.gauges[Gauge.WAITING_SINCE])
        assert since > 0 and seen.gauges[Gauge.WAITING_SINCE] == 0 < seen.gauges[Gauge.WAITED]


def test_random_streams_are_untouched_and_the_hooks_come_off():
    def epoch():
        torch.manual_seed(0)
        return [batch.tolist() for batch in DataLoader(SAMPLES, 32, shuffle=True)], torch.rand(1).item()

    def methods():
        owners = (DataLoader, data.dataloader._BaseDataLoaderIter, data._utils.worker, torch.nn.Module)
        return [dict(vars(owner)) for owner in owners]

    expected, before = epoch(), methods()
    with attempt() as seen:
        assert epoch() == expected
    assert methods() == before and not seen.notes


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_crash_in_a_worker_leaves_a_stack(method, monkeypatch):
    import multiprocessing.forkserver

    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)  # a new worker need not import pytest
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    with attempt() as seen:
        loader = DataLoader([0], None, num_workers=1, collate_fn=ctypes.string_at, multiprocessing_context=method)
        monkeypatch.setattr(data._utils, "MP_STATUS_CHECK_INTERVAL", 0.1)
        try:
            with pytest.raises(RuntimeError, match="worker"):
                list(loader)
        finally:
            multiprocessing.forkserver._forkserver._stop()
        (pid,) = {pid for pid, event in seen.read() if event == events.Joined("worker")}
        assert "string_at" in (seen.folder / f"{pid}.stack").read_text()
