"""A private folder for one run, which goes away even if the kernel is killed."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path

from colabguard.records import secrets
from colabguard.records.errors import GuardError, NoRetry
from colabguard.records.plan import Plan
from colabguard.system import places

# It waits for the end of a pipe that the kernel holds. The second try takes what a dying cell wrote meanwhile.
_JANITOR = 'read -r _; rm -rf -- "$@"; sleep 1; rm -rf -- "$@"'
_LEAST_ROOM = 2**18  # bytes, for plans, events and gauges


class Scratch:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.inputs = folder / "inputs"  # for the variables of a cell that is not forked
        self._count = 0

    def attempt_folder(self, plan: Plan) -> Path:
        self._count += 1
        folder = self.folder / str(self._count)
        try:
            folder.mkdir(mode=0o700)
            plan.write(folder)
        except OSError as error:
            raise NoRetry(f"nothing could be written to the temporary folder ({error.strerror})") from None
        return folder


@contextlib.contextmanager
def scratch() -> Iterator[Scratch]:
    with contextlib.ExitStack() as stack:
        folder = _make()
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.enter_context(_janitor(folder))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)  # while the janitor still stands by
        (folder / secrets.POOL).touch(0o600)
        secrets.pool_in(folder)
        stack.callback(secrets.known)  # what the run's processes have learned, before their file goes
        yield Scratch(folder)


def _make() -> Path:
    problem: OSError | None = None
    for parent in _parents():
        try:
            os.makedirs(parent, mode=0o700, exist_ok=True)
            with tempfile.TemporaryFile(dir=parent, buffering=0) as trial:  # a full disk still makes folders
                os.posix_fallocate(trial.fileno(), 0, _LEAST_ROOM)
            return Path(tempfile.mkdtemp(prefix="colabguard-", dir=parent)).resolve()
        except OSError as error:
            problem = error
    raise GuardError(
        f"Nothing was run: ColabGuard found no room for a temporary folder ({problem and problem.strerror}). "
        "Free some disk, or set TMPDIR to a folder that has room."
    )


def _parents() -> Iterator[str]:
    with contextlib.suppress(OSError):
        temporary = tempfile.gettempdir()
        if "TMPDIR" in os.environ or not _is_in_memory(temporary):
            yield temporary
    yield str(places.home())
    yield from ("/tmp", "/dev/shm")


def _is_in_memory(folder: str) -> bool:
    with contextlib.suppress(OSError):
        return any(line.split()[1:3] == [folder, "tmpfs"] for line in Path("/proc/mounts").read_text().splitlines())
    return False


@contextlib.contextmanager
def _janitor(folder: Path) -> Iterator[None]:
    theirs, ours = os.pipe()
    try:
        argv = ["/bin/sh", "-c", _JANITOR, "colabguard-janitor", str(folder)]
        actions = [(os.POSIX_SPAWN_DUP2, theirs, 0)]
        pid = os.posix_spawn(argv[0], argv, {"PATH": os.defpath}, file_actions=actions, setpgroup=0)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
    finally:
        os.close(theirs)
        os.close(ours)
