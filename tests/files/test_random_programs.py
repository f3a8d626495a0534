"""Random programs of file operations fail at a random point, and must end with the files of a clean run."""

import contextlib
import errno
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
from files import operations
from files.recording import Recording, tree

from colabguard.files import steps
from colabguard.records.errors import NoRetry

LENGTH = 30


@pytest.fixture
def fresh(tmp_path, work):
    """Starts a run among random files."""

    @contextlib.contextmanager
    def start(seed):
        for path in work.iterdir():
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        operations.populate(seed)
        recording = Recording(tmp_path)
        with contextlib.closing(recording.undo):
            yield recording
            recording.undo.settle(succeeded=True, keeps_variables=True)
        shutil.rmtree(recording.scratch.folder)

    return start


def shelved():
    return tree(Path(os.environ["COLABGUARD_HOME"], "taken-back"))


def test_the_files_go_back_to_any_checkpoint_that_is_left_attempt_after_attempt(fresh, work):
    for seed in range(int(os.environ.get("SEEDS", 150))):
        draw, kinds = random.Random(seed), operations.WITH_HARD_LINKS if seed % 2 else operations.IN_PYTHON
        with fresh(seed) as recording:
            points = [(None, 0, tree(work))]
            for _ in range(3):
                with recording.attempt():
                    for number in range(points[-1][1], draw.randint(points[-1][1], LENGTH)):
                        operations.program(seed, number, number + 1, kinds)
                        if draw.random() < 0.15:
                            points.append((point := recording.checkpoint(), number + 1, tree(work)))
                            points[1:-1] = [each for each in points[1:-1] if each[0][0] != point[0]]
                del points[draw.randint(1, len(points)) :]
                if recording.undo.obstacle(points[-1][0]):
                    assert seed % 2, "only a file with two names may be too much to follow"
                    break
                recording.take_back(points[-1][0])
                assert tree(work) == points[-1][2], seed
            assert not recording.run.notes, seed


def test_what_programs_did_is_taken_back_or_refused(fresh, work):
    outcomes = []
    for seed in range(int(os.environ.get("SEEDS", 80))):
        with fresh(seed) as recording:
            before = tree(work)
            with recording.attempt():
                operations.program(seed, 0, 12, operations.WITH_PROGRAMS)
            outcomes.append(recording.undo.obstacle(None))
            if not outcomes[-1]:
                recording.take_back()
                assert tree(work) == before, seed
    assert 0.7 * len(outcomes) < outcomes.count(None) < len(outcomes)


def test_a_disk_that_fills_at_any_step_leaves_the_files_as_the_attempt_did(fresh, work, monkeypatch):
    perform, refused = steps.perform, 0
    for seed in range(40):
        left = [random.Random(seed).randrange(12)]

        def until_full(step, left=left):
            left[0] -= 1
            if left[0] == -1:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), step.path)
            perform(step)

        with fresh(seed) as recording, monkeypatch.context() as patch:
            with recording.attempt():
                operations.program(seed, 0, LENGTH)
            after = tree(work)
            patch.setattr(steps, "perform", until_full)
            try:
                recording.take_back()
            except NoRetry as reason:
                refused += "No space left" in str(reason)
                recording.undo.put_back()
                assert tree(work) == after, seed
    assert refused > 20


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("accident", ["kill", "full disk"])
def test_an_accident_at_any_call_of_the_system_loses_no_contents(fresh, work, accident):
    cut_off = 0
    for seed in range(60):
        with fresh(seed) as recording:
            with recording.attempt():
                operations.program(seed, 0, LENGTH)
            after = tree(work)
            if not (pid := os.fork()):
                take_back_until(recording, random.Random(seed).randrange(60), accident)
            cut_off += os.waitpid(pid, 0)[1] != 0
            # The vault goes with the kernel, so only the user's folder and the shelf count.
            kept = [data for data in (*tree(work).values(), *shelved().values()) if isinstance(data, bytes)]
            for name, data in after.items():
                assert not isinstance(data, bytes) or is_among(data, kept), (seed, name)
            recording.undo._shelf.place_for(str(work / "any"), 1)  # so that this process knows the shelf too
    assert cut_off > 30


def is_among(data, kept):
    """Whole, or as a file and the ends that were cut from it."""
    return (
        not data
        or data in kept
        or any(each and data.endswith(each) and is_among(data[: -len(each)], kept) for each in kept)
    )


def take_back_until(recording, calls, accident):
    left = [calls]

    def count(event, _):
        if event in ("open", "os.rename", "os.link", "os.remove", "os.truncate", "os.mkdir", "os.rmdir"):
            left[0] -= 1
            if left[0] < 0 and accident == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if left[0] < 0 and event not in ("os.remove", "os.truncate", "os.rmdir"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    code = 1
    try:
        sys.addaudithook(count)
        try:
            recording.take_back()
            code = 0
        except NoRetry:
            recording.undo.put_back()
    finally:
        os._exit(code)


CELL = """
import operations
batch_size = 64
def run(first, last):
    for number in range(first, last):
        if number == {fails} and batch_size > 40:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        operations.program({seed}, number, number + 1)
run(0, 8)
for epoch in range(8, 24, 4):
    run(epoch, epoch + 4)
run(24, 30)
"""


@pytest.mark.parametrize("options", ["--start fork", "--start spawn --checkpoint-every 0", "--start kernel"])
def test_a_rescued_cell_leaves_the_tree_of_a_clean_run(kernel, options):
    kernel.ok(f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import operations")
    for seed in range(4):
        seed, trees = f"{options} {seed}", []
        for fails in (None, random.Random(seed).randrange(LENGTH)):
            kernel.reset()
            kernel.ok(f"import operations; operations.populate({seed!r})")
            cell = CELL.format(seed=repr(seed), fails=fails)
            kernel.ok(cell) if fails is None else kernel.guard(cell, options)
            trees.append(tree(kernel.cwd))
        assert len(kernel.causes()) > 1 and trees[0] == trees[1], seed
