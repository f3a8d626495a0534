import subprocess
import sys

import pytest

from colabguard.diagnosis import stacks
from colabguard.watch.findings import with_text

PROGRAM = """import ctypes, faulthandler, resource, sys, threading
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
faulthandler.enable()
def early():
    faulthandler.dump_traceback()
def größe():
    {}
early()
thread = threading.Thread(target=größe)
thread.start()
thread.join()
"""


@pytest.mark.parametrize(
    ("action", "current"), [("ctypes.string_at(0)", "größe"), ("faulthandler.dump_traceback()", "<module>")]
)
def test_the_last_dump_counts_and_the_crashed_or_main_thread_is_current(tmp_path, action, current):
    script = tmp_path / "übung.py"
    script.write_text(PROGRAM.format(action), encoding="utf-8")
    dump = subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
    found = stacks.parse(dump, 7, "script", with_text)
    assert [(stack.pid, stack.current) for stack in found] == [(7, True), (7, False)]
    lines = [stacks.users_line(stack.frames) for stack in found]
    assert lines[0].function == current
    assert action in [line.text for line in lines]


def test_text_without_a_dump():
    for text in ("", "Fatal Python error: Aborted\n\n"):
        assert stacks.parse(text, 1, "cell", with_text) == []
