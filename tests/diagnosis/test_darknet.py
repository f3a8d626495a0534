import shutil
import subprocess

import pytest

from colabguard.diagnosis import explain, observations
from colabguard.records import Program
from colabguard.records.run import Evidence
from colabguard.watch import darknet
from colabguard.watch.findings import gather

ARGV = ("darknet", "detector", "train", "obj.data", "net.cfg")
CONFIG = """[net]
batch=32
subdivisions=1
width=32
height=32
channels=3
max_batches=2
[convolutional]
size=1
filters=7
activation=linear
[region]
anchors=1,1
classes=2
coords=4
num=1
"""
real = pytest.mark.skipif(not shutil.which("darknet"), reason="needs darknet")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for name in "ab":
        # Darknet tells an image's format from its bytes.
        (tmp_path / f"images/{name}.jpg").write_bytes(b"P6 8 8 255\n" + bytes(range(192)))
        (tmp_path / f"labels/{name}.txt").write_text("1 0.5 0.5 0.2 0.2\n\n")
    (tmp_path / "train.txt").write_text("images/a.jpg\nimages/b.jpg\n")
    (tmp_path / "obj.data").write_text("classes = 2\ntrain = train.txt\nbackup = .\n")
    (tmp_path / "net.cfg").write_text(CONFIG)
    return tmp_path


def train(folder, run):
    command = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", *ARGV]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    programs = (Program(ARGV, str(folder)),)
    return gather(Evidence(not done.returncode, log=done.stdout, exit_code=done.returncode, programs=programs), run)


@real
def test_sound_data_trains_and_gets_no_complaint(data, make_run):
    evidence = train(data, make_run())
    assert (data / "net_final.weights").exists()
    assert darknet.problems(evidence) == () and observations(make_run(), evidence) == []


@real
@pytest.mark.parametrize(
    ("file", "text", "problem"),
    [
        ("labels/b.txt", "0 0.5 0.5 0.2 0.2\n0 0 0 0.2 0.2\n", "labels/b.txt, line 2: the box's centre is at the very"),
        ("net.cfg", CONFIG.replace("filters=7", "filters=6"), "net.cfg, line 10: filters=6 does not match classes=2"),
    ],
)
def test_a_crash_points_at_the_file_and_line(data, make_run, file, text, problem):
    (data / file).write_text(text)
    found = explain(train(data, make_run()), make_run())
    assert found.cause == ("user_error" if file == "net.cfg" else "native_crash")  # darknet itself checks the cfg
    assert found.evidence[0].startswith(problem)


@real
@pytest.mark.parametrize(
    ("file", "content", "problem"),
    [
        ("images/b.jpg", b"", "train.txt, line 2: the image 'images/b.jpg' is empty"),
        ("train.txt", b"images/a.jpg\nimages/c.jpg\n", "line 2: the image 'images/c.jpg' does not exist"),
        ("train.txt", b"images/a.jpg\r\nimages/b.jpg\r\n", "CRLF"),
        ("train.txt", b"\xef\xbb\xbfimages/a.jpg\n", "byte order mark"),
    ],
)
def test_an_unreadable_file_is_reported_whatever_the_status(data, make_run, file, content, problem):
    (data / file).write_bytes(content)
    evidence, run = train(data, make_run()), make_run()
    # By chance, darknet either exits with status 0 or crashes.
    said = explain(evidence, run).evidence if evidence.exit_code else observations(run, evidence)
    assert problem in " ".join(said)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("box", "problem"),
    [("2 0.5 0.5 0.2 0.2", "class 2 is out of range"), ("0 120 80 30 30", "outside"), ("cat 0.5 0.5", "whole class")],
)
def test_files_from_windows_found_through_the_command(data, monkeypatch, encoding, box, problem):
    (data / "labels/a.txt").write_text(f"0 0.5 0.5 0.2 0.2\n{box}\n")
    for file in [*data.glob("*.*"), *data.glob("labels/*")]:
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    monkeypatch.chdir(data.parent)
    (found,) = darknet.problems(Evidence(command=f"cd '{data.name}' && ./{' '.join(ARGV)} | tee log"))
    if encoding == "utf-16":
        assert "net.cfg is not UTF-8" in found
    else:
        assert found.startswith("labels/a.txt, line 2") and problem in found


def test_another_commands_failure_is_not_laid_at_darknets_door(data):
    (data / "labels/a.txt").write_text("9 0.5 0.5 0.2 0.2\n" * 100)
    programs = (Program(ARGV, str(data)),)
    assert darknet.problems(Evidence(command="cp a b", programs=programs)) == ()
    assert len(darknet.problems(Evidence(programs=programs))) == darknet.MAX_PROBLEMS + 1


@pytest.mark.parametrize(("log", "checked"), [("Segmentation fault", True), ("CUDA Error: out of memory", False)])
def test_the_data_is_read_beforehand_and_only_if_it_can_be_the_cause(data, make_run, log, checked):
    (data / "labels/a.txt").write_text("9 0.5 0.5 0.2 0.2\n")
    evidence = gather(Evidence(log=log, exit_code=1, programs=(Program(ARGV, str(data)),)), make_run())
    (data / "labels/a.txt").unlink()
    assert bool(evidence.bad_data) == ("class 9" in explain(evidence, make_run()).evidence[0]) == checked
