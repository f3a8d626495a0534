"""After a rescue, the files are those of one clean run."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from files.recording import tree

SHORT = """
def short(size):
    if size > 40:
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
"""
SET_UP = (
    SHORT
    + """
import glob, json, logging, os, shutil, sqlite3, subprocess, zipfile
from pathlib import Path
os.makedirs("upload")
for number in range(10):
    Path(f"upload/{number}.jpg").write_text(f"picture {number}")
Path("results.csv").write_text("id\\n")
"""
)
FAILS = "\nbatch_size = 64\nshort(batch_size)\n"
# Each is what an earlier cell does, and what the guarded one does before it runs short.
CELLS = {
    "clearing and moving by the shell": ("os.makedirs('data/old')", "!rm -rf data\n!mv upload data"),
    "the same within a function": (
        "os.makedirs('data'); Path('data/old').touch()",
        "def main(batch_size=64):\n    !rm -rf data && mv upload data\n    short(batch_size)\nmain()",
    ),
    "unzipping": (
        "shutil.make_archive('data', 'gztar', '.', 'upload'); shutil.rmtree('upload')",
        "!tar xf data.tar.gz && rm data.tar.gz\nos.mkdir('val')\nfor name in sorted(os.listdir('upload'))[:2]:\n"
        "    shutil.move(f'upload/{name}', 'val')",
    ),
    "redirections": (
        "",
        "def main(batch_size=64):\n    os.system('echo 1 >> results.csv')\n    short(batch_size)\nmain()",
    ),
    "a backup": ("", "os.replace('results.csv', 'results.bak')\nPath('results.csv').write_text('new')"),
    "a name from an earlier cell": ("from os import remove", "remove('results.csv')"),
    "a file that an earlier cell opened": (
        "out = open('out.txt', 'w'); out.write('head ')",
        "out.write('row ')\nout.flush()",
    ),
    "a logger": (
        "log = logging.getLogger('training'); log.handlers[:] = [logging.FileHandler('log.txt')]",
        "log.warning('begun')",
    ),
    "a handler that is added once": (
        "logging.getLogger('once').handlers.clear()",
        "log = logging.getLogger('once')\nif not log.handlers:\n    log.addHandler(logging.FileHandler('log.txt'))\n"
        "log.warning('begun')",
    ),
    "a rotating log": (
        "import logging.handlers; log = logging.getLogger('turning')\n"
        "log.handlers[:] = [logging.handlers.RotatingFileHandler('log', maxBytes=9, backupCount=9)]\n"
        "log.warning('first')",
        "for number in range(5):\n    log.warning(f'line {number}')",
    ),
    "a copy over an older one": (
        "os.mkdir('drive'); Path('drive/results.csv').write_text('older')",
        "def main(batch_size=64):\n    if batch_size > 40 and short.__name__ == 'short':\n"
        "        !cp results.csv drive/\n    short(batch_size)\nmain()",
    ),
    "numbered folders": (
        "",
        "os.makedirs(folder := f'runs/exp{len(glob.glob(\"runs/*\"))}')\nPath(folder, 'a').touch()",
    ),
    "a map": ("import numpy as np; np.save('x.npy', np.ones(9))", "x = np.load('x.npy', 'r+')\nx *= 2\nx.flush()"),
    "a map from an earlier cell": ("import numpy as np; x = np.memmap('x', mode='w+', shape=9)", "x += 1\nx.flush()"),
    "a pool's workers": (
        "import multiprocessing",
        "def note(n):\n    open(f'{n}.txt', 'a', 1).write('x\\n')\n"
        "with multiprocessing.get_context('fork').Pool(2) as pool:\n"
        "    pool.map(note, range(4))",
    ),
}


@pytest.fixture(params=["fork", "warm", "kernel"])
def way(request, kernel):
    """The options for it."""
    with kernel.unforkable() if request.param == "warm" else contextlib.nullcontext():
        yield "--start kernel" * (request.param == "kernel")


def rescued(kernel, before, cell, options="", after="pass", look=tree):
    """What a rescue leaves, which must be what a cell that does not run short does."""
    seen = []
    for guarded in (False, True):
        kernel.reset()
        kernel.ok(SET_UP + textwrap.dedent(before) + "\nshort = lambda size: None" * (not guarded))
        kernel.guard(cell, options) if guarded else kernel.ok(cell)
        kernel.ok(after)
        seen.append(look(kernel.cwd))
    assert len(kernel.causes()) > 1 and seen[1] == seen[0]
    return seen[1]


def test_what_a_cell_does_to_files_is_done_once(kernel, way):
    for before, cell in CELLS.values():
        rescued(kernel, before, cell + FAILS, way)


def test_the_report_says_in_one_line_what_was_taken_back_and_nothing_of_it_stays(kernel):
    rescued(kernel, "", "os.mkdir('val')\nshutil.move('upload/1.jpg', 'val')" + FAILS)
    (line,) = (each for each in kernel.last_run()["report"].splitlines() if each.startswith("Files"))
    assert line.endswith("Attempt 1's changes were taken back. 1 moved, 1 new: val, upload/1.jpg.")
    assert not (kernel.root / "home/taken-back").exists()


def rows(folder):
    with contextlib.closing(sqlite3.connect(folder / "study.db")) as db:
        return db.execute("select * from trials").fetchall()


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_rows_of_a_database_are_there_once(kernel, way, mode):
    before = f"""
        db = sqlite3.connect("study.db")
        db.executescript("pragma journal_mode = {mode}; create table trials (n); insert into trials values (0)")
    """
    insert = "db.execute('insert into trials values (1)')\ndb.commit()\ndb.execute('insert into trials values (2)')"
    for opening, closing in (("db = sqlite3.connect('study.db')\n", "db.close()"), ("", "")):
        cell = opening + insert + FAILS + "db.commit()"
        assert len(rescued(kernel, textwrap.dedent(before) + closing, cell, way, "db.close()", rows)) == 3


def test_a_database_in_ram_that_the_cell_changed_rules_out_a_retry(kernel):
    kernel.ok(SET_UP + "db = sqlite3.connect(':memory:'); db.execute('create table t (n)')")
    assert "SQLite" in kernel.guard("db.execute('insert into t values (1)')\ndb.commit()" + FAILS, fails=True).text
    assert kernel.value("db.execute('select count(*) from t').fetchone()") == (1,)


NATIVE = """
import h5py, numpy as np, pyarrow as pa, pyarrow.parquet as pq, safetensors.torch, torch
from torch import save
with h5py.File("features.h5", "w") as file:
    file.create_dataset("x", data=[0], maxshape=(None,))
save(torch.ones(300_000), "model.pt")
"""


def test_libraries_that_write_in_native_code(kernel, way):
    pytest.importorskip("h5py")
    cell = """
        batch_size = 64
        def main():
            with h5py.File("features.h5", "a") as file:
                file["x"].resize((len(file["x"]) + 1,))
            save(torch.load("model.pt") * 2, "model.pt")
            if batch_size > 40 and short.__name__ == "short":
                torch.save({"weights": 1}, "best.pt")
                safetensors.torch.save_file({"x": torch.ones(1)}, "best.safetensors")
                pq.write_table(pa.table({"x": [1]}), "part.parquet")
                torch.jit.script(torch.nn.Linear(1, 1)).save("scripted.pt")
            short(batch_size)
        main()
    """
    after = "Path('seen').write_text(str([len(h5py.File('features.h5')['x']), torch.load('model.pt')[0]]))"
    look = lambda folder: (sorted(tree(folder)), (folder / "seen").read_text())  # noqa: E731
    assert rescued(kernel, NATIVE, cell, way, after, look)[1] == "[2, tensor(2.)]"


def test_an_open_hdf5_file_that_the_cell_changed_rules_out_a_retry(kernel):
    pytest.importorskip("h5py")
    kernel.ok(SET_UP + "import h5py\nfile = h5py.File('x.h5', 'w')\nfile['x'] = [0]")
    cell = "def main(batch_size=64):\n    file['x'][0] += 1\n    short(batch_size)\nmain()"
    assert "x.h5 was changed" in kernel.guard(cell, fails=True).text
    kernel.guard("value = int(file['x'][0])" + FAILS)
    assert kernel.value("value, file.close()") == (1, None)


SCRIPT = (
    SHORT
    + """
import argparse, json, os, colabguard
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int)
size = parser.parse_args().batch_size
def work(epoch):
    os.symlink("x", f"{os.environ['VISITS_CACHE']}/{epoch}-{os.getpid()}")
    print("begun", epoch, file=log, flush=True)
    short(size * (epoch == 3))
    print("ended", epoch, file=log, flush=True)
    json.dump(epoch, open(f"out/{epoch}.json", "w"))
"""
)
PLAIN = "os.makedirs('out')\nlog = open('out/log', 'a')\nprint('head', file=log)\n"


@pytest.fixture
def visits(kernel, tmp_path):
    """The epochs that were begun in the last run, noted in a cache, which stays."""
    kernel.ok(f"import os; os.environ['VISITS_CACHE'] = {str(tmp_path)!r}")

    def read():
        found = [path.name.split("-") for path in sorted(tmp_path.iterdir(), key=lambda path: path.lstat().st_mtime_ns)]
        return [int(epoch) for epoch, pid in found if pid != found[0][1]]

    yield read
    kernel.ok("del __import__('os').environ['VISITS_CACHE']")


def script_rescued(kernel, text, line="!python train.py --batch-size 64", options="", look=tree):
    """The clean run's script never runs short."""
    before = f"Path('train.py').write_text({text!r})"
    seen = []
    for guarded in (False, True):
        kernel.reset()
        kernel.ok(SET_UP + before)
        kernel.guard(line, options) if guarded else kernel.ok(line.replace("64", "1"))
        seen.append(look(kernel.cwd))
    assert len(kernel.causes()) > 1
    return seen


def test_a_script_and_the_commands_around_it(kernel, way, visits):
    line = "!rm -rf logs; mkdir logs && python train.py --batch-size 64 | tee -a logs/all && cp -r out kept"
    clean, after = script_rescued(
        kernel, SCRIPT + PLAIN + "for epoch in range(5): work(epoch); print(epoch)", line, way
    )
    assert after == clean and "kept/4.json" in after


def test_a_resumed_loop_of_a_script_has_its_finished_epochs_files_and_not_the_last_ones(kernel, way, visits):
    text = SCRIPT + PLAIN + "for epoch in colabguard.resumable(range(5), []): work(epoch)"
    clean, after = script_rescued(kernel, text, options=f"{way} --checkpoint-every 0")
    assert after == clean and visits() == [0, 1, 2, 3, 3, 4]


def test_a_script_that_goes_on_from_its_own_checkpoint_keeps_its_files(kernel, visits):
    text = """
        os.makedirs("out", exist_ok=True)
        log = open("log", "a")
        for epoch in range(json.load(open("last.json"))["epoch"] + 1 if os.path.exists("last.json") else 0, 5):
            work(epoch)
            json.dump({"epoch": epoch}, open("last.json", "w"))
    """
    clean, after = script_rescued(kernel, SCRIPT + textwrap.dedent(text))
    assert visits() == [0, 1, 2, 3, 3, 4] and "its own checkpoint, last.json" in kernel.last_run()["report"]
    assert after == {**clean, "log": clean["log"].replace(b"begun 3\n", b"begun 3\n" * 2)}


def test_results_that_a_script_reads_and_extends_are_no_checkpoint(kernel, visits):
    text = """
        for epoch in range(5):
            work(epoch)
            state = json.load(open("state.json")) if os.path.exists("state.json") else {"rows": []}
            json.dump({"rows": [*state["rows"], {"epoch": epoch}]}, open("state.json", "w"))
    """
    clean, after = script_rescued(kernel, SCRIPT + PLAIN + textwrap.dedent(text))
    assert after == clean


def test_a_command_outside_a_notebook(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT + PLAIN + "for epoch in range(5): work(epoch)")
    (tmp_path / "run.sh").write_text("echo run >> runs.txt\nmv new.txt old.txt\npython train.py --batch-size 64\n")
    (tmp_path / "new.txt").write_text("kept")
    (tmp_path / "visits").mkdir()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "VISITS_CACHE": str(tmp_path / "visits")}
    command = [sys.executable, "-m", "colabguard", "run", "--", "bash", "-e", "run.sh"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert not done.returncode and "attempt 2" in done.stderr + done.stdout, done.stderr
    found = tree(tmp_path)
    assert (found["runs.txt"], found["old.txt"], found["out/log"].count(b"head")) == (b"run\n", b"kept", 1)


def test_what_cannot_be_taken_back_rules_out_a_retry_and_the_next_run_has_the_remedy(kernel, way):
    kernel.ok(SET_UP)
    cell = """
        def main(batch_size=64):
            !sed -i s/id/id,label/ results.csv
            os.mkdir("out")
            short(batch_size)
        main()
    """
    reply = kernel.guard(cell, way, fails=True)
    assert kernel.causes() == ["gpu_oom"] and (kernel.cwd / "out").is_dir(), "a failure that stands takes nothing back"
    assert "results.csv was changed in a way that cannot be taken back (line 3: !sed -i s/id/id,label/" in reply.text
    kernel.ok("os.rmdir('out'); Path('results.csv').write_text('id')")
    kernel.guard(cell, way)
    assert kernel.causes() == [None] and (kernel.cwd / "results.csv").read_text() == "id,label"


def test_a_retry_that_cannot_skip_a_program_after_all_puts_the_files_back(kernel, way):
    kernel.ok(SET_UP)
    cell = """
        batch_size = 64
        rate = [0.1 * batch_size]
        !sed -i s/id/id,label/ results.csv
        os.mkdir("out")
        short(batch_size)
    """
    assert "There was no retry" in kernel.guard(cell, way, fails=True).text
    assert kernel.causes() == ["gpu_oom"] and (kernel.cwd / "out").is_dir()
    assert (kernel.cwd / "results.csv").read_text() == "id,label\n"


def test_the_checkpoint_after_a_program_outlasts_those_that_another_size_spoils(kernel):
    cell = """
        !sed -i s/id/id,label/ results.csv
        batch_size = 64
        steps = [640 // batch_size]
        for epoch in range(5):
            open("results.csv", "a", 1).write(f"{epoch}\\n")
            short(batch_size * (epoch == 4))
    """
    rescued(kernel, "", cell, "--checkpoint-every 0")
    assert kernel.last_run()["attempts"][-1]["resumed"] == "line 3"


WAITS = """
batch_size = 64
if batch_size == 64:
    {}
    os.mkfifo("ready")
    open("ready").read()
short(batch_size)
"""


def meanwhile(kernel, action):
    def act():
        action()
        (kernel.cwd / "ready").write_text("go on")

    return {"ready": act}


def test_what_something_else_wrote_meanwhile_stays(kernel, way):
    def edit():
        (kernel.cwd / "notes.txt").write_text("the user's own")
        (kernel.cwd / "out/theirs.txt").write_text("theirs")

    kernel.ok(SET_UP)
    cell = "os.mkdir('out')\nPath('out/ours.txt').touch(exist_ok=False)" + WAITS.format(
        "Path('notes.txt').write_text('a')"
    )
    reply = kernel.guard(cell, way, when=meanwhile(kernel, edit))
    found = tree(kernel.cwd)
    assert (found["notes.txt"], found["out/theirs.txt"]) == (b"the user's own", b"theirs")
    assert "something else had changed it meanwhile: notes.txt" in reply.text


def test_a_log_that_something_else_appends_to_rules_out_a_retry(kernel):
    def append():
        with open(kernel.cwd / "results.csv", "a") as file:
            file.write("theirs\n")

    kernel.ok(SET_UP)
    cell = WAITS.format("with open('results.csv', 'a') as file: file.write('ours\\n')")
    assert "so does something else" in kernel.guard(cell, when=meanwhile(kernel, append), fails=True).text
    assert (kernel.cwd / "results.csv").read_text() == "id\nours\ntheirs\n"


def test_a_run_that_fails_for_good_loses_nothing_that_an_earlier_attempt_wrote(kernel):
    kernel.ok(SET_UP)
    cell = """
        batch_size = 64
        Path("last").write_text(str(batch_size))
        if batch_size == 64:
            Path("best").touch()
        short(99)
    """
    reply = kernel.guard(cell, fails=True)
    assert (kernel.cwd / "best").exists()
    (kept,) = (kernel.root / "home/taken-back").glob("*/*/attempt-1/last")
    assert kept.read_text() == "64" and str(kept.parents[1]) in reply.text
    kernel.ok("short = lambda size: None")
    kernel.guard(cell)
    assert not (kernel.root / "home/taken-back").exists()


def test_a_download_is_not_repeated(kernel):
    before = """
        import http.server, urllib.request
        server = subprocess.Popen(["python", "-um", "http.server", "0", "-b", "127.0.0.1"], stdout=-1, stderr=-1)
        url = server.stdout.readline().decode().split("(")[1].split(")")[0]
    """
    kernel.ok(SET_UP + textwrap.dedent(before))
    kernel.guard("urllib.request.urlretrieve(url + 'results.csv', 'copy.csv')[0]" + FAILS)
    assert kernel.value("server.kill(), server.communicate()[1].count(b'GET')") == (None, 1)
    assert (kernel.cwd / "copy.csv").read_text() == "id\n" and len(kernel.causes()) > 1


def test_a_later_run_does_not_skip_the_program_whose_files_it_lacks(kernel):
    kernel.ok(SET_UP)
    cell = "!cp -r upload data\ncount = len(os.listdir('data'))\nassert os.path.exists('go-on')"
    kernel.guard(cell, "--checkpoint-dir drive", fails=True)
    kernel.ok("shutil.rmtree('data'); Path('go-on').touch(); count = 0")
    kernel.guard(cell, "--checkpoint-dir drive")
    assert kernel.value("count, len(os.listdir('data'))") == (10, 10)


@pytest.mark.parametrize(
    "line",
    [
        'for f in $FROM/*; do mv "$f" val; done',
        "ls $FROM/* | xargs mv -t val",
        "find $FROM -type f -exec mv {} val \\;",
    ],
)
def test_files_that_a_program_moved_in_from_elsewhere_never_pass_for_new_ones(kernel, line, tmp_path):
    kernel.ok(SET_UP + f"os.environ['FROM'] = shutil.move('upload', {str(tmp_path)!r})")
    cell = f"def main(batch_size=64):\n    os.system({'mkdir -p val; ' + line!r})\n    short(batch_size)\nmain()"
    assert "There was no retry" in kernel.guard(cell, fails=True).text
    assert len(list((kernel.cwd / "val").iterdir())) == 10
    kernel.ok("del os.environ['FROM']")


def test_an_archive_that_only_the_failed_attempt_made_goes(kernel):
    cell = """
        def main(batch_size=64):
            if batch_size > 40 and short.__name__ == "short":
                assert not os.system("tar czf upload.tgz upload")
            short(batch_size)
        main()
    """
    assert "upload.tgz" not in rescued(kernel, "", cell)


def test_fetching_and_unpacking_in_the_statement_that_fails(kernel, tmp_path):
    before = f"shutil.make_archive({str(tmp_path / 'pets')!r}, 'gztar', '.', 'upload'); shutil.rmtree('upload')"
    line = f"curl -sO file://{tmp_path}/pets.tar.gz && tar xzf pets.tar.gz && mkdir -p a/b && mv upload/1.jpg a/b"
    cell = f"def main(batch_size=64):\n    assert not os.system({line!r})\n    short(batch_size)\nmain()"
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    assert "a/b/1.jpg" in rescued(kernel, before, cell, look=lambda folder: sorted(tree(folder)))


@pytest.mark.parametrize("reaction", ["os.remove('last.json')", "print('it will be replaced')"])
def test_code_that_looks_for_its_checkpoint_and_does_not_read_it_starts_afresh(kernel, reaction):
    cell = f"""
        def train(batch_size=64):
            if os.path.exists("last.json"):
                {reaction}
            for epoch in range(4):
                open("log", "a", 1).write(f"{{epoch}}\\n")
                short(batch_size * (epoch == 2))
                Path("last.json").write_text(json.dumps({{"epoch": epoch}}))
            return json.loads(Path("last.json").read_text())
        train()
    """
    rescued(kernel, "", cell)
    assert "its own checkpoint" not in kernel.last_run()["report"]
