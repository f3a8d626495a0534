"""The warm start: a kernel that cannot be forked has its cells forked from a template."""

import os
import signal

import pytest
from notebook_kernel import is_alive, wait_until

LIBRARY = """
import os
IMPORTED_BY, SETTING, VERSION = os.getpid(), os.environ.get("SETTING"), {version}
try:
    import optional
except ImportError:
    optional = None
"""
SET_UP = """
import os, sys, threading
if not hasattr(sys, "hazard"):
    sys.hazard = threading.Thread(target=threading.Event().wait, daemon=True)
    sys.hazard.start()
sys.path.insert(0, os.path.abspath("site-packages"))
import library
"""
LOOK = "seen = library.IMPORTED_BY, library.SETTING, library.VERSION, bool(library.optional)"


def prepare(kernel):
    (kernel.cwd / "site-packages").mkdir()
    kernel.write("site-packages/library.py", LIBRARY.format(version=1))
    kernel.ok(SET_UP)
    return kernel


@pytest.fixture
def warm(kernel):
    return prepare(kernel)


def look(kernel):
    kernel.guard(LOOK)
    assert kernel.last_run()["attempts"][0]["start"] == "warm"
    importer, *rest = kernel.value("seen")
    assert importer == kernel.template().pid
    return importer, *rest


def test_cells_and_retries_share_one_import(warm):
    first = look(warm)
    warm.guard(f"if not os.path.exists('once'):\n    open('once', 'w'); os.kill(os.getpid(), 9)\nprint('said')\n{LOOK}")
    assert warm.causes() == ["killed", None] and warm.value("seen") == first == look(warm)


def test_the_cell_sees_what_a_fresh_spawn_would(warm):
    warm.write("mine.py", "def answer(): return 1")
    warm.ok("import mine")
    importer, *_ = look(warm)
    warm.write("mine.py", "def answer(): return 22")
    warm.ok("import importlib; importlib.reload(mine)")
    warm.guard("assert mine.answer() == 22")
    assert warm.last_run()["attempts"][0]["start"] == "warm"
    assert look(warm)[0] == importer
    warm.ok("%env SETTING=new")
    assert look(warm)[1:] == ("new", 1, False)
    warm.write("site-packages/library.py", LIBRARY.format(version=22))
    assert look(warm)[1:] == ("new", 22, False)
    warm.write("site-packages/optional.py", "")
    (warm.cwd / "site-packages/optional-1.dist-info").mkdir()
    assert look(warm)[1:] == ("new", 22, True)


def test_a_library_that_spoils_a_fork_is_imported_by_the_cell(warm):
    warm.write(
        "site-packages/busy.py", "import threading as t\nr = t.Thread(target=t.Event().wait, daemon=True)\nr.start()"
    )
    warm.ok("import busy")
    warm.guard(f"assert busy.r.is_alive()\n{LOOK}")
    assert warm.value("seen[0]") == warm.template().pid


@pytest.mark.parametrize("start", ["auto", "spawn"])
def test_the_kernels_imports_do_not_count_against_a_limit_and_new_ones_do(warm, start):
    for name in ("heavy", "other"):
        warm.write(f"site-packages/{name}.py", "table = b'x' * 150_000_000\nimport time; time.sleep(0.3)")
    warm.ok("import heavy")
    warm.guard("size = len(heavy.table)", f"--start {start} --ram-limit 100MB")
    assert warm.last_run()["attempts"][0]["peak_ram"] < 50e6
    warm.guard("import other, time\ntime.sleep(30)", f"--start {start} --ram-limit 100MB --retries 0", fails=True)
    assert warm.causes() == ["host_oom"]


def test_a_template_that_was_killed_is_replaced(warm):
    importer, *_ = look(warm)
    with open(f"/proc/{importer}/oom_score_adj") as score:
        assert int(score.read()) == 1000
    os.kill(importer, signal.SIGKILL)
    wait_until(lambda: not is_alive(importer), "the template ends")
    assert look(warm)[0] != importer


@pytest.mark.parametrize("patch", ["SystemMemory.available = lambda _: 0", "LONGEST_IDLE = 0"])
def test_the_template_leaves_when_ram_is_short_or_it_has_long_been_idle(warm, patch):
    library = f"""
        import signal, sys
        def come_about(*_):
            sys.modules["colabguard.launch.template"].{patch}
        signal.signal(signal.SIGUSR1, come_about)
        """
    warm.write("site-packages/circumstances.py", library)
    warm.ok("import circumstances")
    warm.guard("circumstances")
    template = warm.template()
    template.send_signal(signal.SIGUSR1)
    wait_until(lambda: not is_alive(template), "the template leaves")


def test_a_library_that_kills_the_template_is_left_to_a_spawn(warm):
    warm.write("site-packages/picky.py", "import os, sys\nif 'template' in ' '.join(sys.orig_argv): os._exit(1)")
    warm.ok("import picky")
    warm.guard("name = picky.__name__")
    assert warm.last_run()["attempts"][0]["start"] == "spawn" and warm.value("name") == "picky"


def test_background_work_outlives_the_template_and_nothing_outlives_the_kernel(new_kernel):
    kernel = prepare(new_kernel())
    kernel.guard("!nohup sleep 1000 >/dev/null 2>&1 & echo $! > pid")
    background, processes = int((kernel.cwd / "pid").read_text()), kernel.descendants()
    kernel.ok("%env SETTING=other")
    look(kernel)
    assert is_alive(background)

    def kill():
        processes.extend(kernel.descendants())
        kernel.process.kill()

    assert kernel.run("%%guard\nopen('ready', 'w'); __import__('time').sleep(100)", when={"ready": kill}).died
    wait_until(lambda: not any(map(is_alive, [background, *processes])), "every process ends")


def test_where_tracing_is_refused_only_a_cell_with_sets_runs_in_the_kernel(new_kernel):
    kernel = prepare(new_kernel(env={"PYTHONHASHSEED": "random"}))
    kernel.ok("import colabguard.system.hashing as hashing\nhashing._ptrace = lambda *_: -1")
    look(kernel)
    kernel.guard("order = list({'cat', 'dog'})")
    run = kernel.last_run()
    assert run["attempts"][0]["start"] == "kernel" and "sets" in run["notes"][0]
