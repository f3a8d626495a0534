"""The process between the kernel and the cell. Orphans come to it, so it can end every one of them.

It runs as a script with no imports from the package, and takes one-letter orders on a socket:

    k       kill: end everything
    r       release: the cell succeeded, so what it started lives on until the kernel ends
    1, 2    nobody reads that output any more

It says "pid PID" at the start, "exit CODE" when the cell's process ends, and "staying" if anything outlives a release.
It says "ended PID CODE" for each orphan, also after a release.
"""

from __future__ import annotations

import os
import select
import signal
import sys

_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/status", "rb") as file:
                children.setdefault(int(file.read().partition(b"\nPPid:")[2].split()[0]), []).append(int(name))
        except (OSError, IndexError):
            continue
    found = list(children.get(os.getpid(), ()))
    for pid in found:
        found += children.get(pid, ())
    return found


class Keeper:
    def __init__(self, kernel: int, child: int, control: int, stdout: int, stderr: int) -> None:
        self.kernel, self.child, self.control = kernel, child, control
        self.outputs = {stdout: 1, stderr: 2}
        self.released = False

    def run(self) -> None:
        alarm, bell = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        try:
            kernel = [os.pidfd_open(self.kernel)]
        except (AttributeError, OSError):
            kernel = []
        while _is_alive(self.kernel) and (self.reap(os.WNOHANG) or not self.released):
            watched = [alarm, *kernel, *(self.outputs if self.released else [self.control])]
            poller = select.poll()
            for each in watched:
                poller.register(each, select.POLLIN)
            for ready, _ in poller.poll(None if kernel else 200):
                if ready in kernel:
                    return
                if ready == self.control:
                    if not self.obey(os.read(ready, 1)):
                        return
                elif ready == alarm:
                    os.read(alarm, 4096)
                else:
                    self.forward(ready)

    def obey(self, order: bytes) -> bool:
        """False if everything is to end."""
        if order == b"r":
            self.released = True
            if self.reap(os.WNOHANG):
                self.say("staying")
            os.set_blocking(self.control, False)  # from now on the kernel listens only now and then
        for source in [source for source, target in self.outputs.items() if order == b"%d" % target]:
            os.close(source)
            del self.outputs[source]
        return order in (b"r", b"1", b"2")

    def forward(self, source: int) -> None:
        """Background output goes where it would have gone unguarded: to the kernel's own descriptors."""
        try:
            if data := os.read(source, 65536):
                os.write(self.outputs[source], data)
                return
        except BlockingIOError:
            return
        except OSError:
            pass
        del self.outputs[source]

    def reap(self, flags: int) -> bool:
        """True while any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, flags)
            except ChildProcessError:
                return False
            if pid == self.child:
                self.say(f"exit {os.waitstatus_to_exitcode(status)}")
            elif pid:
                self.say(f"ended {pid} {os.waitstatus_to_exitcode(status)}")
            if not pid or not flags:
                return True

    def end_all(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while self.reap(os.WNOHANG):
            for pid in descendants():
                try:
                    os.kill(pid, signal.SIGKILL)
                except OSError:
                    continue
            self.reap(0)

    def say(self, line: str) -> None:
        try:
            os.write(self.control, f"{line}\n".encode())
        except OSError:
            return


def _is_alive(kernel: int) -> bool:
    """A keeper that the template forked is not the kernel's child."""
    try:
        with open(f"/proc/{kernel}/status", "rb") as file:
            return os.getppid() == kernel or b"\nState:\tZ" not in file.read()
    except OSError:
        return False


def end_with_parent() -> None:
    _prctl(_SET_PDEATHSIG, signal.SIGKILL)


def volunteer() -> None:
    """If the system must kill, let it be this process and not the kernel."""
    try:
        with open("/proc/self/oom_score_adj", "w") as file:
            file.write("1000")
    except OSError:
        pass


def _prctl(option: int, value: int) -> None:
    import ctypes

    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def split(stdout: int, stderr: int, keepers: tuple[int, ...]) -> int:
    """Become the keeper, and fork the child with these as its output. Returns as os.fork() does."""
    os.setsid()  # out of reach of the signals that Jupyter sends to the kernel's group
    _prctl(_SET_CHILD_SUBREAPER, 1)
    if pid := os.fork():
        return pid
    os.setpgid(0, 0)
    end_with_parent()
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for descriptor in {stdout, stderr, *keepers}:
        os.close(descriptor)
    volunteer()
    return 0


def _execute(argv: list[str]) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        print(f"{argv[0]}: {'command not found' if missing else error.strerror}", file=sys.stderr, flush=True)
        os._exit(127 if missing else 126)


def main(arguments: list[str]) -> None:
    """KERNEL CHILD CONTROL OUT ERR, and if there is no child yet, its descriptors and command."""
    keeper = Keeper(*map(int, arguments[:5]))
    if not keeper.child:
        stdout, stderr, *others = map(int, arguments[5].split())
        keeper.child = split(stdout, stderr, (keeper.control, *keeper.outputs))
        if not keeper.child:
            _execute(arguments[6:])
        for descriptor in {stdout, stderr, *others}:
            os.close(descriptor)
    try:
        keeper.say(f"pid {keeper.child}")
        keeper.run()
    finally:
        keeper.end_all()


if __name__ == "__main__":
    main(sys.argv[1:])
