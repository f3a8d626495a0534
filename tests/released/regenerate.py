"""Write stored/RELEASE again: python tests/released/regenerate.py RELEASE [NAME ...], where RELEASE is its commit.

These files stand for what users have on their disks. Do this to add a program, never to make a test pass.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from notebook_kernel import Kernel
from released.kinds import KINDS
from released.programs import CHECKPOINTS, RESCUES
from released.stored_files import RELEASES, STORED, WORK, command_file, machine_key, relocated, versions

from colabguard.state.archive import Archive


def checkpoints(program, kernel, target):
    (kernel.cwd / "stop").touch()
    program.guard(kernel, "--checkpoint-every 0 --checkpoint-dir drive", fails=True)
    path = max(kernel.cwd.glob("drive/*/*[!k]"), key=lambda each: Archive(each).meta["serial"])  # not the lock
    data = relocated(path.read_bytes(), WORK, [])
    for private in (kernel.root, os.environ["PYTHONPATH"], sys.prefix):
        assert str(private).encode() not in data, private
    save(target / path.relative_to(kernel.cwd), data)
    return {}


def rescue(program, kernel, target):
    run = program.guard(kernel)
    (sizes,), (record,) = kernel.root.glob("home/sizes/*"), kernel.root.glob("home/runs/*")
    assert list(json.loads(sizes.read_text())["machines"]) == [machine_key(run["runtime"])]
    assert not program.command or sizes.name == command_file(program.command, kernel.cwd, kernel.cwd / "train.py")
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    private = {kernel.cwd: WORK, kernel.temporary: "/tmp", os.environ["PYTHONPATH"]: "/opt", boot: "boot"}
    private |= {sys.prefix: "/usr/local", sys.base_prefix: "/usr"}
    for path in (sizes, record):
        text = path.read_text()
        for old, new in private.items():
            text = text.replace(str(old), new)
        save(target / path.relative_to(kernel.root), text.encode())
    return {"result": program.result(kernel)}


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def store(program, write, target):
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.TemporaryDirectory() as root:
        kernel = Kernel(root)
        try:
            assert kernel.value("__import__('colabguard').__file__").startswith(os.environ["PYTHONPATH"])
            program.prepare(kernel)
            about = {"versions": versions(program), **write(program, kernel, target)}
        finally:
            kernel.close()
    save(target / "about.json", json.dumps(about).encode() + b"\n")
    print(target.name, about)


def main(release, *names):
    folder = RELEASES[release]
    with tempfile.TemporaryDirectory() as checkout:
        files = subprocess.check_output(["git", "archive", release, "colabguard"], cwd=Path(__file__).parents[2])
        subprocess.run(["tar", "x", "-C", checkout], input=files, check=True)
        os.environ["PYTHONPATH"] = checkout
        for programs, write in ((CHECKPOINTS | KINDS, checkpoints), (RESCUES if folder == STORED else {}, rescue)):
            for name in [name for name in programs if name in names or not names]:
                store(programs[name], write, folder / name)


if __name__ == "__main__":
    main(*sys.argv[1:])
