"""Failures that a size can cure, and those that none can, with no framework."""

import pytest

NUMPY = "import numpy as np, time\nMB = 125_000  # float64 values\n"
LOOP = """
seen = 0
for step in range(len(data) // BATCH_SIZE):
    batch = data[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]
    weights += len(batch)
    if step == 1:
        activations = np.ones(len(batch) * 10 * MB)
        time.sleep(0.2)
        del activations
    seen += len(batch)
"""
CUDA = (
    "CUDA out of memory. Tried to allocate {asked} MiB. GPU 0 has a total capacity of 1000.00 MiB of which "
    "800.00 MiB is free. Of the allocated memory 200.00 MiB is allocated by PyTorch, and 0 bytes is reserved by "
    "PyTorch but unallocated."
)


@pytest.fixture
def notebook(kernel):
    kernel.ok(NUMPY + f"data, weights, CUDA = np.arange(6000), np.zeros(3), {CUDA!r}")
    return kernel


def test_a_batch_twenty_times_too_large_fits_on_the_second_attempt(notebook, start):
    notebook.ok("BATCH_SIZE = 600")
    reply = notebook.guard(LOOP, f"--start {start} --ram-limit 300MB")
    size, seen, weight = notebook.value("BATCH_SIZE, seen, float(weights[0])")
    assert notebook.causes() == ["host_oom", None]
    assert 13 <= size < 30
    assert seen == weight == 6000 // size * size, "the failed attempt was rolled back"
    assert f"600 -> {size}" in reply.text and "activations = np.ones" in reply.text
    assert notebook.last_run()["fidelity"] == "changed"


def test_a_cell_that_ended_with_room_to_spare_is_told_and_not_run_again(notebook):
    cell = """
        BATCH_SIZE = 200
        samples = [bytearray(b"x") * 3_000_000 for _ in range(BATCH_SIZE)]
        time.sleep(0.2)
        del samples
    """
    notebook.guard(cell, "--ram-limit 200MB")
    assert notebook.causes() == ["host_oom", "host_oom", None]
    assert "there is room" in notebook.last_run()["report"]


def test_many_small_allocations_are_measured_and_not_undershot(notebook):
    cell = """
        BATCH_SIZE = 200
        for step in range(2400 // BATCH_SIZE):
            samples = [bytearray(b"x") * 3_000_000 for _ in range(BATCH_SIZE)]
            time.sleep(0.02)
            del samples
            __import__("colabguard.probe").probe.current.gauges[0] += 1  # as an optimizer's step does
    """
    notebook.guard(cell, "--ram-limit 200MB")
    assert 30 <= notebook.value("BATCH_SIZE") < 66
    assert notebook.causes()[:3] == ["host_oom", "host_oom", "undersized"]


def test_the_size_is_remembered_until_something_changes(notebook):
    cell = "BATCH_SIZE = 100\n" + LOOP
    notebook.guard(cell, "--ram-limit 300MB")
    fitted = notebook.value("BATCH_SIZE")
    assert "--fresh" in notebook.guard(cell, "--ram-limit 300MB").text
    assert (notebook.causes(), notebook.value("BATCH_SIZE")) == ([None], fitted)
    notebook.guard(cell, "--ram-limit 300MB --fresh")
    assert notebook.causes() == ["host_oom", None]
    notebook.guard(cell, "--ram-limit 350MB")
    assert notebook.causes() == ["host_oom", None]
    notebook.ok("data = np.arange(3000)")
    notebook.guard(cell, "--ram-limit 350MB")
    assert notebook.causes() == ["host_oom", None]


@pytest.mark.parametrize("method", ["fork", "spawn", "kernel"])
def test_a_gpu_failure_is_retried_from_the_state_before(notebook, method):
    notebook.ok("config, log = {'train': {'batch_size': 256}, 'val_batch_size': 512}, []")
    cell = """
        size = config["train"]["batch_size"]
        weights += 1
        log.append(size)
        if size * 20 > 800:
            raise RuntimeError(CUDA.format(asked=size * 20))
    """
    notebook.guard(cell, f"--start {method}")
    config, log, weight = notebook.value("config, log, float(weights[0])")
    assert notebook.causes() == ["gpu_oom", None]
    assert 20 <= log[0] <= 40 and (len(log), weight) == (1, 1)
    assert config == {"train": {"batch_size": log[0]}, "val_batch_size": 512}


def test_a_cell_in_the_kernel_is_stopped_at_the_limit_and_retried(notebook):
    cell = """
        BATCH_SIZE = 100
        parts = []
        for _ in range(BATCH_SIZE):
            parts.append(np.ones(3 * MB))
            time.sleep(0.002)
        del parts
    """
    notebook.guard(cell, "--start kernel --ram-limit 200MB")
    assert notebook.causes() == ["host_oom", None]
    assert notebook.value("BATCH_SIZE") == 50


def test_what_the_kernel_held_before_is_not_counted_as_the_cells(notebook):
    notebook.ok("held = np.ones(200 * MB)")
    notebook.guard("total = held.sum()", "--start kernel")
    assert notebook.value("__import__('colabguard').last_run().attempts[0].base_ram") < 50e6


def test_the_evaluation_size_is_lowered_when_evaluation_fails(notebook):
    notebook.ok(
        """
        batch_size, eval_batch_size = 32, 400
        def evaluate():
            if eval_batch_size > 40:
                raise RuntimeError(CUDA.format(asked=eval_batch_size * 20))
        """
    )
    notebook.guard("steps = 100 // batch_size\nevaluate()")
    assert notebook.value("batch_size, 20 <= eval_batch_size <= 40") == (32, True)
    assert notebook.last_run()["fidelity"] == "equivalent"


def test_a_literal_inside_an_earlier_function_is_lowered(notebook, start):
    notebook.ok(
        "def train():\n    bs = 128\n    if bs > 40: raise RuntimeError(CUDA.format(asked=bs * 20))\n    return bs"
    )
    notebook.guard("used = train()", f"--start {start}")
    assert 20 <= notebook.value("used") <= 40


@pytest.mark.parametrize(
    "line", ["table = np.ones(900 * MB)", "table = [np.ones(MB) for _ in range(900)]", "table = np.ones(10**15)"]
)
def test_what_no_size_cures_ends_within_three_attempts(notebook, line):
    reply = notebook.guard(f"batch_size = 256\nweights += 1\n{line}", "--ram-limit 200MB", fails=True)
    causes = notebook.causes()
    assert set(causes) == {"host_oom"} and len(causes) <= 3
    assert line in notebook.last_run()["report"] and "did not shrink" in reply.text
    assert notebook.value("float(weights[0]), 'batch_size' in globals()") == (0, False)


def test_a_leak_is_named_and_not_retried(notebook):
    cell = """
        batch_size, losses, outputs = 64, [], []
        for step in range(10_000):
            losses.append(0.5)
            outputs.append(np.ones(MB))
            print(f"step {step}/10000 loss 0.5")
            time.sleep(0.015)
    """
    notebook.guard(cell, "--ram-limit 300MB", fails=True)
    assert notebook.causes() == ["host_oom"]
    assert "leak" in (report := notebook.last_run()["report"]) and "`outputs`" in report


def test_growth_does_not_hide_in_what_the_kernel_had_freed(notebook):
    notebook.ok("import psutil\npins = [bytearray(b'x') * 60_000 for _ in range(4000)][99::100]")
    cell = """
        before = psutil.Process().memory_info().rss
        pieces = [bytearray(b"x") * 60_000 for _ in range(2000)]
        grown = psutil.Process().memory_info().rss - before
        del pieces
    """
    notebook.guard(cell, "--start fork")
    assert notebook.value("grown") > 100e6


def test_restore_brings_back_the_state_at_a_memory_exception(notebook, start):
    reply = notebook.guard("weights += 5\nepoch = 7\nraise MemoryError('no room')", f"--start {start}", fails=True)
    assert reply.error == "MemoryError" and "restore()" in reply.text and "--batch NAME" in reply.text
    assert notebook.value("float(weights[0])") == 0
    notebook.ok("import colabguard; colabguard.last_run().restore()")
    assert notebook.value("float(weights[0]), epoch") == (5, 7)
    assert "nothing to restore" in notebook.run("colabguard.last_run().restore()").text


def test_an_ordinary_error_keeps_the_work_and_is_the_same_exception(notebook, start):
    notebook.ok("class Mine(Exception):\n    def __init__(self, a, b): super().__init__(f'{a} {b}'); self.b = b")
    reply = notebook.guard("batch_size = 64\nweights += 1\nraise Mine(1, 2)", f"--start {start}", fails=True)
    assert "raise Mine(1, 2)" in reply.text and "colabguard/" not in "".join(reply.of("error")[0]["traceback"])
    assert notebook.value("type(e := __import__('sys').last_value) is Mine, e.b, float(weights[0])") == (True, 2, 1)
    assert notebook.causes() == ["user_error"]


def test_min_batch_and_retries_are_respected(notebook):
    cell = "bs = 256\nopen('sizes', 'a').write(f'{bs} ')\nraise RuntimeError(CUDA.format(asked=bs * 20))"
    assert "--min-batch" in notebook.guard(cell, "--min-batch 100", fails=True).text
    assert "--retries" in notebook.guard(cell, "--retries 0", fails=True).text
    assert (notebook.cwd / "sizes").read_text() == "256 100 256 "


def test_an_unusual_name_is_given_with_batch(notebook):
    notebook.ok("chunk, batch_size = 256, 8")
    notebook.guard("if batch_size and chunk > 40: raise RuntimeError(CUDA.format(asked=chunk * 20))", "--batch chunk")
    assert notebook.value("20 <= chunk <= 40, batch_size") == (True, 8)


def test_file_cache_and_the_kernels_pages_do_not_count(notebook, start):
    notebook.ok("held = np.ones(300 * MB); np.save('big.npy', held)")
    cell = "total = held.sum() + np.load('big.npy', mmap_mode='r').sum(); time.sleep(0.3)"
    notebook.guard(cell, f"--start {start} --ram-limit 150MB")
    assert notebook.value("int(total)") == 600 * 125_000


def test_pages_that_a_fork_copies_do_count(notebook):
    notebook.ok("held = np.ones(400 * MB)")
    notebook.guard("held += 1; time.sleep(2)", "--start fork --ram-limit 150MB", fails=True)
    assert notebook.causes() == ["host_oom"]
    assert notebook.value("float(held.max())") == 1


@pytest.mark.parametrize("method", ["fork", "kernel"])
def test_a_timeout_keeps_the_work(notebook, method):
    reply = notebook.guard("weights += 1\ntime.sleep(100)", f"--timeout 1 --start {method}", fails=True)
    assert (reply.error, notebook.causes()) == ("GuardError", ["timed_out"])
    assert notebook.value("float(weights[0])") == 1


def test_a_deadlock_shows_its_stack_and_can_be_restored(notebook):
    cell = "import threading\ndef wait_for_ever(): threading.Event().wait()\nweights += 1\nwait_for_ever()"
    assert "wait_for_ever" in notebook.guard(cell, "--stall-timeout 1", fails=True).text
    assert notebook.causes() == ["stalled"]
    notebook.ok("import colabguard; colabguard.last_run().restore()")
    assert notebook.value("float(weights[0])") == 1


def test_exit_zero_is_success_and_another_status_is_not(notebook):
    notebook.guard("import sys; done = True; sys.exit(0); done = False")
    assert notebook.value("done") and notebook.last_run()["status"] == "succeeded"
    assert notebook.guard("sys.exit(2)", fails=True).error == "SystemExit"


def test_a_syntax_error_shows_the_users_line_and_runs_nothing(notebook):
    reply = notebook.guard("weights += 1\nprint('unclosed", fails=True)
    assert reply.error == "SyntaxError" and "print('unclosed" in reply.text
    assert (notebook.causes(), notebook.value("float(weights[0])")) == (["user_error"], 0)


def test_what_an_earlier_cell_computed_from_the_size_follows_it(notebook, start):
    notebook.ok("import math\nBATCH_SIZE = 60\nsteps = math.ceil(data.shape[0] / BATCH_SIZE)\ntotal = 2 * steps")
    cell = """
        if BATCH_SIZE > 40: raise RuntimeError("CUDA out of memory.")
        seen = sum(len(data[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]) for step in range(total // 2))
    """
    assert "200 -> 400" in notebook.guard(cell, f"--start {start}").text
    assert notebook.value("BATCH_SIZE, total, seen") == (30, 400, 6000)


def test_an_object_made_for_the_old_size_is_named(notebook):
    notebook.ok("bs = 60\nrates = np.linspace(1, 0, len(data) // bs)")
    assert "`rates` was made for" in notebook.guard("rates\nif bs > 40: raise MemoryError").text


def test_a_sweep_over_sizes_is_told_that_its_label_is_wrong(notebook):
    notebook.write("train.py", "import sys\nif int(sys.argv[2]) > 40: raise RuntimeError('CUDA out of memory.')")
    reply = notebook.guard("for n in [32, 48, 64]:\n    !python train.py --batch_size {n}")
    assert "still says 48" in reply.text and "still says 64" in reply.text and "still says 32" not in reply.text
