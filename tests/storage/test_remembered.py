import json
import subprocess
import sys
from dataclasses import replace

import pytest

from colabguard.records.facts import TrainerAccumulates
from colabguard.records.machine import Gpu, Runtime
from colabguard.records.plan import Plan
from colabguard.records.remedies import Ceiling
from colabguard.records.units import GiB
from colabguard.storage import remembered
from colabguard.storage.remembered import forget, recall, remember

T4 = Runtime("colab", "Colab T4", 2, 11 * GiB, 10 * GiB, 5 * GiB, 5 * GiB, GiB, (Gpu("Tesla T4", 15 * GiB),))
BATCH = Ceiling("batch", ("train", "either"), 256, 96)
SIZES = Plan((BATCH, Ceiling("workers", ("either",), 8, 0)), facts=(TrainerAccumulates(),))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COLABGUARD_HOME", str(tmp_path))
    return tmp_path / "sizes"


def test_recall_and_forget():
    forget("../cell")
    remember("../cell", T4, None, SIZES)
    remember("../cell", T4, GiB, Plan((BATCH,)))
    later = replace(T4, ram=T4.ram - 8192, ram_free=GiB, gpus=(Gpu("Tesla T4", 15 * GiB, 100),))
    assert recall("../cell", later, None) == SIZES
    assert recall("../cell", T4, GiB) == Plan((BATCH,))
    assert recall("../cell", T4, GiB + 1) == recall("other", T4, None) == Plan()
    remember("../cell", T4, GiB, Plan())
    assert recall("../cell", T4, GiB) == Plan()
    forget("../cell")
    assert recall("../cell", T4, None) == Plan()


@pytest.mark.parametrize(
    "other", [{"cpus": 8}, {"ram": 12 * GiB}, {"shm": GiB}, {"gpus": ()}, {"gpus": (Gpu("L4", 22 * GiB),)}]
)
def test_other_hardware(other):
    remember("cell", T4, None, SIZES)
    assert recall("cell", replace(T4, **other), None) == Plan()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"version": 3', '"version": 4'),
        ('"new": 96', '"new": 0'),
        ('"new": 96', '"new": 999'),
        ('"new": 96', '"new": 9.5'),
        ('"batch"', '"colour"'),
        ('["either"]', "7"),
        ("}", ""),
    ],
)
def test_a_damaged_store_is_ignored_and_replaced(folder, old, new):
    remember("cell", T4, None, SIZES)
    (path,) = folder.iterdir()
    path.write_text(path.read_text().replace(old, new))
    assert recall("cell", T4, None) == Plan()
    remember("cell", T4, None, SIZES)
    assert recall("cell", T4, None) == SIZES


def test_bounded(folder, monkeypatch):
    monkeypatch.setattr(remembered, "MOST_KEYS", 3)
    for limit in range(20):
        remember("cell", T4, limit, SIZES)
    (path,) = folder.iterdir()
    assert len(json.loads(path.read_text())["machines"]) == remembered.MOST_MACHINES
    assert recall("cell", T4, 19) == SIZES
    for key in "abcdef":
        remember(key, T4, None, SIZES)
    assert len(list(folder.iterdir())) == 3


def test_a_home_that_cannot_be_written(folder):
    folder.write_text("a file")
    remember("cell", T4, None, SIZES)
    forget("cell")
    assert recall("cell", T4, None) == Plan()


WRITER = f"""
import sys
from colabguard.storage.remembered import *
from colabguard.records.facts import *
from colabguard.records.plan import *
from colabguard.records.remedies import *
from colabguard.records.machine import *
print(flush=True)
sys.stdin.read()
for index in range(40):
    remember(sys.argv[1] + str(index), {T4!r}, None, {SIZES!r})
    remember("shared", {T4!r}, None, {SIZES!r})
    assert recall("shared", {T4!r}, None)
"""


def test_two_kernels_at_once():
    pipe = subprocess.PIPE
    kernels = [subprocess.Popen([sys.executable, "-c", WRITER, name], stdin=pipe, stdout=pipe) for name in "ab"]
    for kernel in kernels:
        with kernel.stdout:
            kernel.stdout.readline()
    for kernel in kernels:
        kernel.stdin.close()
    assert [kernel.wait() for kernel in kernels] == [0, 0]
    assert all(recall(f"{name}{index}", T4, None) == SIZES for name in "ab" for index in range(40))
