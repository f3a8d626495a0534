"""Runs that the release recorded are read back whole."""

import json
import os
import shutil

import pytest
from released.programs import RESCUES
from released.stored_files import STORED

from colabguard import history


def stored(name):
    (path,) = (STORED / name).glob("home/runs/*")
    return json.loads(path.read_text())


def changes(attempt):
    return [(each["name"], each["old"], each["new"], each["fidelity"]) for each in attempt["changes"]]


@pytest.mark.parametrize("name", RESCUES)
def test_a_record_keeps_its_documented_fields(name):
    then = stored(name)
    run = history.from_dict(then)
    now = run.to_dict()
    for field in ("status", "fidelity", "title", "started", "seconds", "runtime", "ram_limit", "notes"):
        assert now[field] == then[field]
    for ours, theirs in zip(now["attempts"], then["attempts"], strict=True):
        for field in ("cause", "steps", "peak_ram", "peak_gpu", "curve"):
            assert ours[field] == theirs[field]
        for knob, old in zip(ours["knobs"], theirs["knobs"], strict=True):
            assert old.items() <= knob.items()  # fields may be added
        assert changes(ours) == changes(theirs)
        for field in ("summary", "advice", "evidence", "where") if theirs["diagnosis"] else ():
            assert ours["diagnosis"][field] == theirs["diagnosis"][field]
    assert history.from_dict(now).to_dict() == now
    assert f"Finished on attempt {len(then['attempts'])} " in str(run)


@pytest.mark.parametrize(
    ("name", "fidelity", "change"), [("script", "changed", (64, 24)), ("split", "equivalent", (64, 32))]
)
def test_a_rescue_is_reported_as_it_was(name, fidelity, change):
    run = history.from_dict(stored(name))
    assert [attempt.cause for attempt in run.attempts] == ["gpu_oom", None]
    assert (run.status, run.fidelity) == ("succeeded", fidelity)
    assert [(each.old, each.new) for each in run.attempts[-1].changes] == [change]


def test_new_runs_join_the_old_ones(new_kernel):
    kernel = new_kernel(env={"COLABGUARD_HOME": os.environ["COLABGUARD_HOME"]})
    for name in RESCUES:
        shutil.copytree(STORED / name / "home", os.environ["COLABGUARD_HOME"], dirs_exist_ok=True)
    kernel.guard("answer = 42")
    runs = history.recent(limit=50)
    assert sorted(run.title for run in runs) == sorted(["answer = 42", *(stored(name)["title"] for name in RESCUES)])
    assert [run.started for run in runs] == sorted((run.started for run in runs), reverse=True)
