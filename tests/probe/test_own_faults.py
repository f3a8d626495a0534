"""A bug in the guard is called the guard's, and costs the user as little as it can."""

import pytest


def break_it(kernel, name):
    """Whatever calls it trips over None, in our own code."""
    module, _, attribute = name.rpartition(".")
    kernel.ok(f"import pkgutil; setattr(pkgutil.resolve_name('colabguard.{module}'), {attribute!r}, None); log = []")


@pytest.mark.parametrize("method", ["fork", "kernel"])
@pytest.mark.parametrize("name", ["knobs.source.find_sites", "knobs.configs.ledger._read"])
def test_a_broken_hook_is_switched_off(new_kernel, method, name):
    kernel = new_kernel()
    kernel.write("config.json", '{"batch_size": 8}')
    break_it(kernel, name)
    reply = kernel.guard("log.append(open('config.json').read())", f"--start {method}")
    assert kernel.value("log") == ['{"batch_size": 8}']
    assert kernel.causes() == ["unknown", None] and "a fault in ColabGuard, not in your code" in reply.text


def test_a_cell_whose_results_we_fail_to_return_is_not_run_again(new_kernel):
    kernel = new_kernel()
    break_it(kernel, "state.changes.entries_of")
    reply = kernel.guard("print('once', file=open('ran', 'a'))", fails=True)
    assert (kernel.cwd / "ran").read_text() == "once\n" and "a fault in ColabGuard" in reply.text


def test_a_broken_planner_keeps_the_work_and_the_users_own_error(new_kernel):
    kernel = new_kernel()
    break_it(kernel, "planning.plan")
    reply = kernel.guard("log.append(1); 1 / 0", fails=True)
    assert (reply.error, kernel.value("log")) == ("ZeroDivisionError", [1]) and "a fault of its own" in reply.text


@pytest.mark.parametrize(
    "cell",
    [
        "open(None)",
        "open('config.json', 'q')",
        "for each in 5: pass",
        "import colabguard; colabguard.resumable(range(3), 5)",
        "import colabguard; colabguard.diagnose(3)",
        "import subprocess; subprocess.run([1])",
        "import argparse; argparse.ArgumentParser().add_argument(3)",
        "%matplotlib no-such-backend",
        "from IPython.display import clear_output; clear_output(1, 2, 3)",
    ],
)
def test_the_users_mistake_stays_theirs_when_it_passes_through_us(kernel, cell):
    plain = kernel.run(cell).error
    assert plain and kernel.guard(cell, fails=True).error == plain
    assert len(kernel.causes()) == 1 and "fault in ColabGuard" not in kernel.last_run()["report"]


def test_a_call_that_does_not_fit_our_wrapper_fails_in_the_originals_words(kernel):
    plain = kernel.run("import os; os.system()")
    guarded = kernel.guard("import os; os.system()", fails=True)
    assert "missing required argument 'command'" in plain.text and "missing required argument 'command'" in guarded.text
    assert kernel.causes() == ["user_error"]


def test_an_error_that_a_magic_shows_has_none_of_our_frames(kernel):
    kernel.write("mistaken.py", "def read(): open(None)\nread()")
    shown = kernel.run("%%guard\n%run mistaken.py").text
    assert "in read" in shown and "colabguard/" not in shown and "hidden" not in shown


LIBRARIES = """
import argparse, concurrent.futures.process, importlib.util, multiprocessing.pool, subprocess
for name in ("joblib", "click", "absl.flags", "torch", "lightning", "transformers.trainer", "keras", "tensorflow"):
    if importlib.util.find_spec(name.partition(".")[0]):
        __import__(name)
"""
LIST_WRAPPERS = """
import functools, inspect, sys
from colabguard.probe.tracebacks import is_ours
from colabguard.probe.trampoline import Patch

def listing(patch, owner, name, wrapper, *more, init=Patch.__init__, **options):
    init(patch, owner, name, wrapper, *more, **options)
    Patch.listed.append((patch._patched, wrapper))
Patch.__init__, Patch.listed = listing, []

def blames_us(wrapped, wrapper):
    'Call the hook, and have it trip on its first line.'
    needed = [each for each in inspect.signature(wrapper).parameters.values() if each.default is each.empty]
    arguments = [None for each in needed[1:] if each.kind <= each.POSITIONAL_OR_KEYWORD]
    while isinstance(wrapper, functools.partial):
        wrapper = wrapper.func
    # As a trace function, int raises a TypeError and has no frame of its own.
    sys.settrace(lambda frame, *_: int if frame.f_code is wrapper.__code__ else None)
    try:
        wrapped(*arguments)
    except TypeError as error:
        return wrapper.__qualname__, is_ours(error)
    finally:
        sys.settrace(None)
"""


def test_each_wrapper_that_breaks_is_known_to_be_ours(new_kernel):
    kernel = new_kernel()
    kernel.ok(LIST_WRAPPERS)
    kernel.guard(LIBRARIES + "verdicts = [blames_us(*each) for each in Patch.listed]", "--start kernel")
    verdicts = kernel.value("verdicts")
    assert len(verdicts) > 15 and [name for name, ours in verdicts if not ours] == []


def test_a_wrapper_that_misreads_a_library_costs_only_its_hooks(new_kernel):
    pytest.importorskip("torch")
    kernel = new_kernel()
    kernel.ok("import torch, colabguard.frameworks.torch.watching.loader_passes as passes; passes.monotonic = None")
    kernel.guard("batches = len(list(torch.utils.data.DataLoader(range(8), 2)))")
    assert kernel.value("batches") == 4 and kernel.causes() == ["unknown", None]


@pytest.mark.parametrize("method", ["fork", "kernel"])
def test_a_fault_that_is_tolerated_leaves_a_trace_without_its_message(new_kernel, method):
    kernel = new_kernel()
    cell = "class Mute(Exception):\n    def __str__(self): raise KeyError('private')\nraise Mute"
    kernel.guard(cell, f"--start {method}", fails=True)
    (trace,) = kernel.last_run()["faults"]
    assert trace.startswith("reading an exception's message: KeyError (colabguard/probe/") and "private" not in trace
