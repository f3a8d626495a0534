"""--checkpoint-dir: whose the checkpoints are, where they cannot be kept, and what the options make of them."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from colabguard.system import colab

OPTIONS = "--no-dashboard --checkpoint-every 0 --checkpoint-dir"
CELL = """
    for epoch in range(4):
        if epoch == stop_at():
            raise ValueError
        print("epoch", epoch)
"""
SET_UP = "import os\nstop_at = lambda: int(os.environ['STOP_AT'])"


def epochs(kernel, stop_at, folder="drive"):
    kernel.ok(f"{SET_UP}\nos.environ['STOP_AT'] = '{stop_at}'")
    reply = kernel.guard(CELL, f"{OPTIONS} {folder}", fails=stop_at < 4)
    return [int(line.split()[1]) for line in reply.stdout.splitlines() if line.startswith("epoch")]


def test_live_kernels_keep_their_own_checkpoints_and_a_dead_one_leaves_them(kernel, new_kernel):
    other = new_kernel(cwd=kernel.cwd)
    assert epochs(other, 3) == [0, 1, 2]
    assert epochs(kernel, 1) == [0]
    assert "Another kernel" in kernel.last_run()["report"]
    assert epochs(kernel, 9) == [1, 2, 3]
    assert epochs(other, 3) == []  # it went on from its own, which the first one's success did not remove
    other.process.kill()
    other.manager.provisioner.process.wait()
    assert epochs(kernel, 9) == [3]
    assert not list((kernel.cwd / "drive").iterdir())


@pytest.mark.parametrize(
    ("folder", "why"), [("a_file/checkpoints", "Not a directory"), ("drive/MyDrive/checkpoints", "not mounted")]
)
def test_a_folder_that_cannot_keep_them_is_named_first_and_retries_still_resume(kernel, folder, why):
    kernel.write("a_file", "")
    cell = """
        import os
        for epoch in range(3):
            if epoch == 2 and not os.path.exists("died"):
                os.mkdir("died")
                os.kill(os.getpid(), 9)
            print("epoch", epoch, flush=True)
    """
    text = kernel.guard(cell, f"{OPTIONS} {folder}").text
    assert why in text.partition("epoch 0")[0] and text.count("epoch 0") == 1
    assert sorted(path.name for path in kernel.cwd.iterdir()) == ["a_file", "died"]


def test_a_command_is_warned_first_too(tmp_path):
    (tmp_path / "a_file").touch()
    command = [sys.executable, "-m", "colabguard", "run", "--checkpoint-dir", "a_file/x", "--", "echo", "working"]
    output = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
    assert "Checkpoints cannot be kept" in output.partition("working\n")[0]


def test_which_paths_lie_on_an_unmounted_drive(tmp_path, monkeypatch):
    monkeypatch.setattr(colab, "_MOUNT_POINTS", (tmp_path / "gdrive", Path("/proc")))
    for made in ("gdrive/MyDrive", "drive/MyDrive"):
        (tmp_path / made).mkdir(parents=True)
    assert colab.unmounted_drive(f"{tmp_path}/gdrive/MyDrive/run") == tmp_path / "gdrive"  # a local leftover
    assert colab.unmounted_drive(f"{tmp_path}/mount/My Drive/run") == tmp_path / "mount"
    assert colab.unmounted_drive(f"{tmp_path}/drive/MyDrive/new/run") is None
    assert colab.unmounted_drive("/proc/run") is None


@pytest.mark.parametrize(("typed", "name"), [("run#2", "run#2"), ("run #2's comment", "run"), ("'a #b' # c", "a #b")])
def test_a_comment_begins_only_between_words(kernel, typed, name):
    kernel.guard("pass", f"--checkpoint-dir {typed}")
    assert [path.name for path in kernel.cwd.iterdir()] == [name]


LOWERED = """
    batch_size, chunk, sizes = 64, 48, []
    for epoch in range(3):
        if batch_size > 40 and os.path.exists("tight"):
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if epoch == 2 and os.path.exists("tight"):
            raise ValueError
        sizes.append(batch_size)
"""


@pytest.mark.parametrize(
    ("option", "size"),
    [("--min-batch 48", 64), ("--keep-batch", 64), ("--batch chunk", 64), ("--min-batch 32 --batch batch_size", 32)],
)
def test_what_is_typed_wins_over_a_checkpoint(kernel, option, size):
    kernel.ok("import os; os.mkdir('tight')")
    kernel.guard(LOWERED, f"{OPTIONS} drive", fails=True)
    (kernel.cwd / "tight").rmdir()
    reply = kernel.guard(LOWERED, f"{OPTIONS} drive {option}")
    assert kernel.value("sizes") == [size] * 3
    assert ("A checkpoint was not used" in reply.text) == (size == 64)


@pytest.mark.parametrize(("option", "sizes"), [("", [32, 32, 64]), ("--keep-batch", [64] * 3)])
def test_what_is_typed_wins_over_a_scripts_checkpoint(tmp_path, option, sizes):
    script = textwrap.dedent(LOWERED).replace("range(3)", "colabguard.resumable(range(3))")
    (tmp_path / "train.py").write_text(f"import os, colabguard{script}print(sizes)")
    command = [sys.executable, "-m", "colabguard", "run", *OPTIONS.split(), "drive"]
    (tmp_path / "tight").mkdir()
    assert subprocess.run([*command, "--", sys.executable, "train.py"], cwd=tmp_path, capture_output=True).returncode
    (tmp_path / "tight").rmdir()
    output = subprocess.check_output([*command, *option.split(), "--", sys.executable, "train.py"], cwd=tmp_path)
    assert str(sizes) in output.decode()


@pytest.mark.parametrize("front_end", ["cell", "command"])
def test_what_is_typed_wins_over_remembered_sizes(kernel, front_end):
    code = "import os\nbatch_size = 64\nif batch_size > 40 and os.path.exists('tight'):\n    raise MemoryError\n"
    kernel.write("train.py", code + "open('size', 'w', 1).write(f'{batch_size}\\n')")

    def size(option):
        if front_end == "cell":
            kernel.guard((kernel.cwd / "train.py").read_text(), option)
        else:
            command = [sys.executable, "-m", "colabguard", "run", *option.split(), "--", sys.executable, "train.py"]
            subprocess.run(command, cwd=kernel.cwd, check=True, capture_output=True)
        return int((kernel.cwd / "size").read_text())

    (kernel.cwd / "tight").mkdir()
    lowered = size("")
    (kernel.cwd / "tight").rmdir()
    assert [size(each) for each in ("--min-batch 48", "--keep-batch", "--batch chunk", "")] == [64, 64, 64, lowered]
    assert lowered <= 40
