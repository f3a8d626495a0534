import ast
import runpy
from types import SimpleNamespace

import pytest

from colabguard.knobs.source import fit_function, fit_tree
from colabguard.records.facts import TrainerAccumulates


def fitted(source, probe, namespace=None):
    return ast.unparse(fit_tree(ast.parse(source), "<ipython-input-1-a>", probe, namespace))


@pytest.mark.parametrize(
    "source, name, phase",
    [
        ("BATCH_SIZE = 64", "BATCH_SIZE", "train"),
        ("batch_size: int = 64", "batch_size", "train"),
        ("epochs, bs = 3, 64", "bs", "train"),
        ("cfg.SOLVER.IMS_PER_BATCH = 64", "cfg.SOLVER.IMS_PER_BATCH", "train"),
        ("cfg['val']['batch_size'] = 64", "cfg['val']['batch_size']", "eval"),
        ("class Config:\n val_batch_size = 64", "Config.val_batch_size", "eval"),
        ("class Args:\n batch_size: int = field(default=64)", "Args.batch_size", "train"),
        ("opt = {'test': {'batch_size': 64}}", "opt.test.batch_size", "eval"),
        ("opt = dict(batch_size=64)", "opt.batch_size", "train"),
        ("batch_size = {'val': 64}", "batch_size.val", "eval"),
        ("def evaluate(model, *, batch_size=64): pass", "evaluate(batch_size=)", "eval"),
        ("model.train(data='x', batch=64)", "model.train(batch=)", "train"),
        ("val_loss = model.fit(x, batch_size=64)", "model.fit(batch_size=)", "train"),
        ("model.predict(x, batch_size=64)", "model.predict(batch_size=)", "eval"),
        ("def train():\n val_loader = DataLoader(data, batch_size=64)", "DataLoader(batch_size=)", "eval"),
        ("def train():\n loader = DataLoader(test_set, batch_size=64)", "DataLoader(batch_size=)", "eval"),
        ("batch_size = int(os.getenv('B', 64))", "batch_size", "train"),
        ("batch_size = args.size or 64", "batch_size", "train"),
        ("batch_size = 64 if gpu else None", "batch_size", "train"),
    ],
)
def test_a_size_is_found_and_lowered_only_for_its_phase(attempt, source, name, phase):
    other = attempt((64, 16), phase={"train": "eval", "eval": "train"}[phase])
    assert fitted(source, other.probe) == ast.unparse(ast.parse(source))
    assert other.knobs == {(name, phase, 64)} and not other.changes
    retry = attempt((64, 16), phase=phase)
    assert fitted(source, retry.probe) == ast.unparse(ast.parse(source.replace("64", "16")))
    assert retry.changes == {(name, f"line {len(source.splitlines())}", 64, 16)}


@pytest.mark.parametrize(
    "source",
    [
        "batch_size = image.size(0)",
        "batch_size = x.shape[1]",
        "batch = 0",
        "batch = 1\nfor x in data: batch += 1",
        "load(batch=True, prefetch=True, workers=0, bs=-1)",
        "ThreadPoolExecutor(max_workers=64)",
        "'{batch}'.format(batch=64)",
        "wandb.log({'batch': 64})",
        "n = 64\nfor n in sizes: train(batch=n)",
        "n = 64\ndef run(n): train(batch=n)",
    ],
)
def test_look_alikes_are_no_knobs(attempt, source):
    first = attempt()
    fitted(source, first.probe)
    assert not first.knobs


@pytest.mark.parametrize("expression", ["n", "m", "2 * half", "cfg.size", "table['size']", "2 ** 6"])
def test_an_argument_is_lowered_and_its_variable_is_not(attempt, expression):
    names = {"m": 64, "half": 32, "cfg": SimpleNamespace(size=64), "table": {"size": 64}}
    exec(fitted(f"n = 64\nseen = dict(batch={expression})", attempt((64, 16)).probe, names), names)
    assert (names["seen"], names["n"], names["m"]) == ({"batch": 16}, 64, 64)


def test_resolving_runs_none_of_the_users_code(attempt):
    class Config:
        size = property(lambda self: pytest.fail("the property ran"))

    assert fitted("f(batch=cfg.size)", attempt((64, 16)).probe, {"cfg": Config()}) == "f(batch=cfg.size)"


def test_a_size_is_never_lowered_twice(attempt):
    names = {}
    exec(fitted("BS = 64\nseen = dict(batch_size=BS, bs=BS // 2)", attempt((64, 32), (32, 8)).probe), names)
    assert names["seen"] == {"batch_size": 32, "bs": 16}


def test_evaluation_is_lowered_apart_from_the_variable_that_it_shares(attempt):
    names = {}
    exec(fitted("BS = 64\nval = dict(batch_size=BS)", attempt((64, 16), phase="eval").probe), names)
    assert (names["BS"], names["val"]) == (64, {"batch_size": 16})


def test_a_sink_that_accumulates_gets_the_size_as_written(attempt):
    retry = attempt((64, 16), facts=[TrainerAccumulates()])
    assert fitted("batch_size = 64", retry.probe) == "batch_size = 64"
    assert retry.knobs and not retry.changes


def test_the_batch_option_names_the_only_batch(attempt):
    probe = attempt((64, 16), batch_name="cfg.chunk").probe
    assert fitted("chunk = 64\nbatch_size = 64", probe) == "chunk = 16\nbatch_size = 64"


MODULE = """
import functools

class Base:
    def run(self):
        return 1

class Trainer(Base):
    @functools.wraps(Base.run, assigned=())
    def run(self, bs=64):
        batch_size = 64
        return super().run(), bs, (lambda: batch_size)()

def other():
    batch_size = 64
    return batch_size
"""


def test_an_existing_function_is_lowered_until_the_probe_closes(attempt, write):
    module = runpy.run_path(str(write("trainer.py", MODULE)))
    trainer, retry = module["Trainer"](), attempt((64, 16), (16, 4))
    for _ in range(2):
        fit_function(type(trainer).run, retry.probe)
    assert (trainer.run(), module["other"]()) == ((1, 16, 16), 64)
    assert retry.changes == {("run(bs=)", "trainer.py, line 9", 64, 16), ("batch_size", "trainer.py, line 11", 64, 16)}
    retry.probe.close()
    assert trainer.run() == (1, 16, 64)


def test_a_function_whose_file_was_edited_keeps_its_code(attempt, write):
    other = runpy.run_path(str(write("edited.py", MODULE)))["other"]
    write("edited.py", MODULE.replace("return batch_size", "return batch_size + 1000"))
    fit_function(other, attempt((64, 16)).probe)
    assert other() == 64
