"""colabguard.resumable, in real kernels and scripts."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest

import colabguard

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
EVERY = "--checkpoint-every 0"

SETUP = """
import os, random, signal, colabguard, numpy as np

# A retry takes back the failed attempt's files, but not those of a cache.
os.makedirs("kept", exist_ok=True)
os.environ["TEST_CACHE"] = os.path.abspath("kept")

def die_once(name="kept/killed"):
    if not os.path.exists(name):
        open(name, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)

def visit(what):
    with open("kept/visits", "a") as file:
        print(what, file=file)
"""

TRAIN = """
import torch

def train(kill_at=None, given=True):
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 1)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = torch.utils.data.DataLoader(torch.randn(12, 3), 4, shuffle=True)
    losses, step = [], 0
    for epoch in colabguard.resumable(range(3), *[model, optimizer, schedule, losses] * given):
        for rows in colabguard.resumable(loader, *[model, optimizer, losses] * given):
            if step == kill_at:
                die_once()
            visit(step)
            loss = model(rows).square().mean()
            loss.backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
            step += 1
        schedule.step()
    return step, losses, [each.tolist() for each in model.state_dict().values()]
"""


def visits(kernel):
    return (kernel.cwd / "kept/visits").read_text().split()


def test_outside_a_guard_it_only_iterates():
    assert list(colabguard.resumable(range(3), [], weights=np.zeros(2))) == [0, 1, 2]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="cannot restore best, of type float"):
        colabguard.resumable(range(3), best=0.5)
    with pytest.raises(TypeError, match="such as range"):
        colabguard.resumable(10)


@needs_torch
@pytest.mark.parametrize("given", [True, False])
def test_nested_loops_resume_bit_for_bit(kernel, given):
    kernel.ok(SETUP + TRAIN + "expected = train(); os.remove('kept/visits')")
    kernel.guard(f"result = train(5, {given})", EVERY)
    assert kernel.causes() == ["killed", None]
    assert visits(kernel) == list(map(str, range(9)))
    assert kernel.value("result") == kernel.value("expected")


def test_calls_of_one_function_do_not_mix_and_objects_keep_their_identity(kernel, start):
    kernel.ok(SETUP)
    kernel.ok("""
        def walk(name, kill_at=None):
            rng, position = np.random.default_rng(len(name)), np.zeros(2)
            notes = {"path": [], "position": position}
            for number, _ in colabguard.resumable(enumerate("abcd")):
                if (name, number) == kill_at:
                    die_once()
                position += rng.random(2) + random.random()
                notes["path"].append(float(position[0]))
                visit(name + str(number))
            return notes["path"], notes["position"] is position
        def main(kill_at=None):
            random.seed(0)
            return [walk(name, kill_at) for name in ("a", "bb")]
        expected = main(); os.remove("kept/visits")
    """)
    kernel.guard("result = main(('bb', 2))", f"{EVERY} --start {start}")
    assert kernel.value("result") == kernel.value("expected")
    assert visits(kernel) == ["a0", "a1", "a2", "a3", "bb0", "bb1", "a3", "bb2", "bb3"]


@pytest.mark.parametrize("items", ["range(0, 16, batch_size)", "iter(range(0, 16, batch_size))"])
def test_another_batch_size_restarts_the_loop_and_says_so(kernel, items):
    kernel.ok(SETUP)
    cell = f"""
        def main(batch_size=4):
            seen = []
            for first in colabguard.resumable({items}, seen):
                if first >= 8 and batch_size > 2:
                    raise MemoryError
                seen += range(first, first + batch_size)
            return seen
        seen = main()
    """
    kernel.guard(cell, EVERY)
    assert kernel.value("seen") == list(range(16))
    assert "started from the beginning" in kernel.last_run()["report"]


def test_a_damaged_checkpoint_falls_back_and_other_settings_never_resume(kernel):
    kernel.ok(SETUP)
    kernel.ok("""
        def main(rate):
            total = np.zeros(1000)
            for number in colabguard.resumable(range(5), total):
                if number == 3 and broken:
                    raise ValueError
                total += rate
                visit(number)
            return float(total[0])
    """)
    cell, options = "result = main(rate)", f"{EVERY} --checkpoint-dir drive"

    def fail_then_run(between):
        kernel.ok("rate, broken = 1, True")
        kernel.guard(cell, options, fails=True)
        (kernel.cwd / "kept/visits").unlink()
        between()
        kernel.ok("broken = False")
        kernel.guard(cell, options)
        return kernel.value("result"), visits(kernel), kernel.last_run()["report"]

    def damage():
        (newest,) = kernel.cwd.glob("drive/*/*.a")
        newest.write_bytes(b"\xff" * 100 + newest.read_bytes()[100:])

    result, visited, report = fail_then_run(damage)
    assert (result, visited) == (5, ["2", "3", "4"]) and "checksum" in report
    result, visited, report = fail_then_run(lambda: kernel.ok("rate = 2"))
    assert (result, len(visited)) == (10, 5) and "other settings" in report


def test_a_checkpoint_that_cannot_be_written_does_not_cost_the_run(kernel):
    kernel.ok(SETUP)
    cell = """
        import resource
        def main():
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
            total = np.zeros(100_000)
            for _ in colabguard.resumable(range(3), total):
                total += 1
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            return float(total[0])
        result = main()
    """
    kernel.guard(cell, EVERY)
    assert kernel.value("result") == 3 and "could not be written" in kernel.last_run()["report"]


@needs_torch
def test_ranks_resume_at_the_same_iteration_with_their_own_state(tmp_path):
    (tmp_path / "train.py").write_text(
        SETUP
        + """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
own, shared = [], torch.zeros(1)
for number in colabguard.resumable(range(8), own, shared):
    part = torch.tensor([float(number)])
    dist.all_reduce(part)
    if (rank, number) == (1, 6) and not os.path.exists("failed"):
        open("failed", "w").close()
        raise ValueError
    shared += part
    own.append(rank * 100 + number)
    if not rank:
        visit(number)
with open(f"result{rank}", "w") as file:
    print(own, shared.item(), file=file)
dist.destroy_process_group()
"""
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "train.py"]
    command = [sys.executable, "-m", "colabguard", "run", "--checkpoint-every", "0.000001", "--checkpoint-dir", "drive"]
    (tmp_path / "kept").mkdir()
    for succeeds in (False, True):
        (tmp_path / "kept/visits").write_text("")
        done = subprocess.run([*command, "--", *launch], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    assert 3 <= int((tmp_path / "kept/visits").read_text().split()[0]) <= 6
    for rank in (0, 1):
        assert (tmp_path / f"result{rank}").read_text() == f"{[rank * 100 + n for n in range(8)]} 56.0\n"
