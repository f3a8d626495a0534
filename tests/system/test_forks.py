import os
import threading

import psutil
import pytest

from colabguard.system import faults
from colabguard.system.forks import in_a_fork


def spin():
    while True:
        pass


def test_the_result_comes_back_and_nothing_else_does(capfd):
    seen = []

    def work():
        seen.append(os.write(1, b"noise"))
        return seen

    assert (in_a_fork("working", work), seen, capfd.readouterr().out) == ([5], [], "")


@pytest.mark.parametrize(
    ("work", "limits", "error"),
    [
        (spin, {"seconds": 0.2}, "TimeoutError"),
        (threading.Event().wait, {}, "TimeoutError"),
        (lambda: len(bytearray(2**28)), {"room": 2**24}, "EOFError"),
    ],
    ids=["too long", "stuck", "too large"],
)
def test_a_fork_that_gives_no_answer_is_ended_and_leaves_a_trace(work, limits, error):
    traces, before = [], psutil.Process().children()
    with faults.reported_to(traces.append):
        assert in_a_fork("working", work, **limits) is None
    assert traces[0].startswith(f"working: {error}") and psutil.Process().children() == before
