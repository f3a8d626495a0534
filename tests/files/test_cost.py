"""What is kept for a retry that may never come."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from files.recording import tree

from colabguard.files import vault

LARGE = bytes(range(256)) * 8000


def test_a_dataset_that_is_removed_or_rewritten_is_not_copied(recording, work):
    for name in ("old", "resized"):
        Path(name).mkdir()
        for number in range(5):
            Path(name, str(number)).write_bytes(LARGE)
    before, inodes = tree(work), {path.stat().st_ino for path in work.glob("*/*")}
    with recording.attempt():
        shutil.rmtree("old")
        for path in Path("resized").iterdir():
            path.write_bytes(b"smaller")
    assert {path.stat().st_ino for path in recording.vault()} == inodes
    recording.take_back()
    assert tree(work) == before


def test_a_large_file_is_not_copied_for_changes_in_place_and_then_rules_out_a_retry_only_if_it_changed(recording):
    with open("features", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, 2 * vault.LARGEST_EDITED)
    os.utime("features", (1, 1))
    with recording.attempt(), open("features", "r+b") as file:
        file.read(1)
    assert not recording.vault() and recording.undo.obstacle(None) is None
    with recording.attempt(), open("features", "r+b") as file:
        file.write(b"x")
    assert "features was changed" in recording.undo.obstacle(None) and "test_cost.py" in recording.undo.obstacle(None)


def test_a_model_that_is_saved_at_each_epoch_is_kept_only_for_the_checkpoints_that_are_left(recording):
    Path("last.pt").write_bytes(LARGE)
    with recording.attempt():
        for epoch in range(10):
            for _ in range(3):
                Path("last.pt").write_bytes(LARGE + bytes([epoch]))
            point = recording.checkpoint()
        Path("last.pt").write_bytes(b"cut off")
    assert len(recording.vault()) == 3
    recording.take_back(point)
    assert Path("last.pt").read_bytes() == LARGE + bytes([9])
    recording.take_back()
    assert Path("last.pt").read_bytes() == LARGE


def test_an_open_that_fails_leaves_a_large_file_as_it_was(recording):
    Path("model").write_bytes(LARGE)
    inode = os.stat("model").st_ino
    with recording.attempt(), pytest.raises(ValueError):
        open("model", "wb", encoding="utf-8")  # noqa: SIM115
    assert (Path("model").read_bytes(), os.stat("model").st_ino) == (LARGE, inode)
    assert recording.undo.obstacle(None) is None


def test_the_room_of_removed_files_is_given_up_when_the_disk_fills(recording, monkeypatch):
    Path("archive.zip").write_bytes(LARGE)
    with recording.attempt():
        os.remove("archive.zip")
    recording.undo.make_room()
    assert recording.vault()
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((4096, 4096, *[100] * 8)))
    recording.undo.make_room()
    assert not recording.vault() and "archive.zip was removed" in recording.undo.obstacle(None)


def test_files_on_another_disk_are_taken_back_there(recording, monkeypatch):
    other = Path(tempfile.mkdtemp(dir="/dev/shm"))
    try:
        monkeypatch.chdir(other)
        for name in ("removed", "overwritten"):
            Path(name).write_bytes(LARGE)
        before = tree(other)
        with recording.attempt():
            os.remove("removed")
            Path("overwritten").write_text("new")
            Path("added").write_bytes(LARGE)
        inode = os.stat("added").st_ino
        recording.take_back()
        (shelf,) = recording.undo._shelf.in_use()
        assert tree(other) == before and (shelf / "attempt-1/added").stat().st_ino == inode
    finally:
        recording.undo.settle(succeeded=True, keeps_variables=True)
        shutil.rmtree(other)
    assert not shelf.parents[1].exists()


def test_very_many_new_files_are_all_taken_back_and_the_old_ones_among_them_stay(recording, work):
    Path("data").mkdir()
    Path("data/1400").write_text("old")
    before = tree(work)
    with recording.attempt():
        for number in range(1500):
            Path("data", str(number)).write_text("new")
    recording.take_back()
    assert tree(work) == before
