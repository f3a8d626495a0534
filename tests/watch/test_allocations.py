"""The size of an allocation that never failed, read from a real process."""

import subprocess
import sys

import pytest

from colabguard.watch.allocations import Ledger

MB = 2**20


@pytest.fixture
def watched():
    """Runs a statement in another process, and returns what the ledger then says, in MiB."""
    program = "import mmap\nwhile True: exec(input()); print(flush=True)"
    ledger = Ledger()
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def run(statement):
            process.stdin.write(f"{statement}\n".encode())
            process.stdin.flush()
            if not process.stdout.readline():
                process.wait()
            ledger.update([process.pid])
            return tuple(round(each / MB) for each in ledger.filling())

        run(f"block = lambda size: mmap.mmap(-1, size * {MB}, mmap.MAP_PRIVATE)")
        run(f"fill = lambda size: [large.write(bytes(4096)) for _ in range(size * {MB} // 4096)]")
        yield run
        process.kill()


def test_it_outlasts_the_process(watched):
    assert watched("large = block(100)") == (100, 100)
    assert watched("fill(40)") == (100, 60)
    assert watched("import os; os._exit(0)") == (100, 60)


@pytest.mark.parametrize("then", ["fill(100)", "large.close()", "pieces = [b'x' * 50_000 for _ in range(500)]"])
def test_one_that_is_not_being_filled_is_not_blamed(watched, then):
    watched("large = block(100)")
    assert watched(then) == (0, 0)
