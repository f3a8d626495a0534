import dataclasses
import json
import math
import os
import subprocess
import sys

import pytest
from made_up import alter

from colabguard import history
from colabguard.records import Cause, Change, Diagnosis, Fidelity, Frame, Knob, Origin, Stack
from colabguard.records.machine import Gpu, Runtime
from colabguard.records.remedies import Ceiling
from colabguard.records.run import Attempt, Progress, Sample, Status
from colabguard.run import Run
from colabguard.storage import runs

RUNTIME = Runtime("colab", "Colab T4", 2, 10**10, 10**9, 10**9, 10**9, 10**9, (Gpu("Tesla T4", 2**34),))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("COLABGUARD_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def make(started=1.0):
    frame = Frame("train.py", 3, "train", "loss.backward()")
    diagnosis = Diagnosis(Cause.GPU_OOM, "ran out", ("x",), where=frame, stacks=(Stack(1, "cell", (frame,)),))
    first = Attempt(1, diagnosis=diagnosis, knobs=[Knob("batch", "train", 256, "bs", "", Origin.SINK)])
    change = Change("bs", "", 256, 96, Fidelity.CHANGED)
    second = Attempt(2, steps=7, changes=[change], remedies=(Ceiling("batch", ("train",), 256, 96),))
    alter(second, curve=second.curve.plus(Sample(1.5, 100, gpu_memory=(5,), gpu_use=(0.5,), loss=0.25)))
    return Run(RUNTIME, 10**9, 6, "tr\udc80in é", started, status=Status.SUCCEEDED, attempts=[first, second])


def test_round_trip():
    data = json.loads(json.dumps(dataclasses.replace(make(), _restore=print).to_dict()))
    assert (data["version"], data["status"], data["fidelity"]) == (1, "succeeded", "changed")
    assert [(each["cause"], each["steps"]) for each in data["attempts"]] == [("gpu_oom", 0), (None, 7)]
    back = history.from_dict(data)
    assert back == make()
    assert back.attempts[0].cause is Cause.GPU_OOM and back.attempts[0].knobs[0].origin is Origin.SINK


def test_strict_json():
    run = make()
    alter(run.attempts[1], progress=Progress(loss=math.nan, left=math.inf))
    run.seconds = math.nan
    back = history.from_dict(json.loads(json.dumps(run.to_dict(), allow_nan=False)))
    assert back.attempts[1].progress == Progress() and math.isnan(back.seconds)


def test_fields_may_come_and_go():
    data = make().to_dict() | {"novelty": 1}
    del data["notes"]
    assert history.from_dict(data) == make()


@pytest.mark.parametrize("damage", [{"version": 2}, {"attempts": 3}, {"status": "odd"}, {"ram_limit": "x"}])
def test_bad_records_are_refused_and_skipped(home, damage):
    with pytest.raises(ValueError, match="version|damaged"):
        history.from_dict(make().to_dict() | damage)
    runs.record(make())
    (good,) = (home / "runs").iterdir()
    for index, text in enumerate([json.dumps(json.loads(good.read_text()) | damage), "{", "[]", "\0"]):
        (home / f"runs/9{index}.json").write_text(text)
    assert history.recent(1) == [make()]


def test_newest_first_private_and_bounded(home, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "not-for-the-record")
    monkeypatch.setattr(runs, "MOST_RUNS", 5)
    assert history.recent() == []
    for started in range(5, 13):
        runs.record(make(started))
        runs.record(make(started))
    assert [run.started for run in history.recent(3)] == [12, 11, 10]
    files = list((home / "runs").iterdir())
    assert len(files) == 5
    assert not any(path.stat().st_mode & 0o077 for path in (home, home / "runs", *files))
    assert "not-for-the-record" not in files[0].read_text()


def test_a_huge_run_is_thinned(home):
    run = make()
    run.title = "x" * 10**6
    alter(run.attempts[1].curve, samples=[Sample(second, second) for second in range(6000)])
    runs.record(run)
    (path,) = (home / "runs").iterdir()
    assert path.stat().st_size <= runs.MOST_BYTES
    (back,) = history.recent()
    assert back.attempts[0] == run.attempts[0] and back.attempts[1].curve.samples[-1].ram == 5999


def test_a_home_that_cannot_be_written(home):
    home.write_text("a file")
    runs.record(make())
    assert history.recent() == []


KERNEL = """
import resource, sys
from colabguard import history
from colabguard.storage import runs
from colabguard.records.run import *
from colabguard.run import Run
from colabguard.system.profiler import profile
run = Run(profile(), 10**9, 6, "kept", attempts=[Attempt(1, curve=Curve([Sample(12, 900 * 10**6)]))])
runs.record(run)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # as a full disk does, this cuts a write short
run.title = "lost"
runs.record(run)
print("recorded", flush=True)
sys.stdin.read()
"""


def test_a_kernel_with_a_full_disk_that_then_dies(home):
    with subprocess.Popen([sys.executable, "-c", KERNEL], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as kernel:
        assert kernel.stdout.readline() == b"recorded\n"
        assert [(run.status, run.title) for run in history.recent()] == [("running", "kept")]
        kernel.kill()
    (run,) = history.recent()
    assert run.status == "failed" and "kernel died" in run.notes[0] and "900 MB" in run.notes[0]
    (path,) = (home / "runs").iterdir()
    path.write_text(path.read_text().replace(f'"owner": [{kernel.pid},', f'"owner": [{os.getpid()},'))
    assert history.recent()[0].status == "failed", "another process with the same id is not the kernel"


@pytest.mark.parametrize(
    "line",
    [
        "login('hf_SECRETSECRETSECRETSECRET')",
        "python t.py --hf-token SECRETSECRET --epochs 3",
        "python t.py --wandb_api_key=SECRETSECRET",
        "os.environ['WANDB_API_KEY'] = 'SECRET0123456789'",
        "%env KAGGLE_KEY=SECRET0123456789",
        'wandb.login(key="SECRET0123456789")',
        "!wandb login SECRET01234567890123456789",
        "!git clone https://me:SECRET@example.com/private.git",
        "!curl -H 'Authorization: Bearer SECRETSECRETSECRET' localhost",
        "connect(password='SECRET')",
    ],
)
def test_secrets_reach_neither_the_history_nor_the_page(home, tmp_path, line):
    run = make()
    run.title, run.notes = line, [f"{line!r} ended with status 1"]
    alter(
        run.attempts[0],
        diagnosis=Diagnosis(Cause.UNKNOWN, "failed", evidence=(line,), where=Frame("t.py", 1, "f", line)),
    )
    runs.record(run)
    run.save(tmp_path / "page.html")
    texts = [path.read_text() for path in (tmp_path / "page.html", *(home / "runs").iterdir())]
    assert len(texts) == 2 and all("***" in text and "SECRET" not in text for text in texts)


@pytest.mark.parametrize(
    "line", ["python t.py --max-tokens 512 --tokenizer gpt2-medium1", "f(pad_token='[PAD]', key=lambda x: x[1])"]
)
def test_what_only_resembles_a_secret_stays(line):
    assert dataclasses.replace(make(), title=line).to_dict()["title"] == line
