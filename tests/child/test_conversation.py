"""What a guarded cell says to the notebook and asks of it, where an unguarded run is no yardstick.

Displays, plots, magics and top-level await are among the cases of test_differential.py.
"""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap
import zipfile

import nbformat
import pytest
from notebook_kernel import ANSI, is_alive, wait_until


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@pytest.fixture
def guard(kernel, start):
    """Runs a cell by each start method, and checks that it was that one."""

    def run(source, **options):
        reply = kernel.guard(source, f"--start {start}", **options)
        last = kernel.last_run()
        assert [attempt["start"] for attempt in last["attempts"]] == [start], last["notes"]
        return reply

    return run


def test_native_writes_reach_their_streams(guard):
    reply = guard("""
        import ctypes, os
        os.write(1, b"raw out\\n")
        os.write(2, b"raw err\\n")
        os.system("echo from a program")
        ctypes.CDLL(None).printf(b"from C\\n");
        """)
    assert reply.stdout == "raw out\nfrom a program\nfrom C\n" and reply.stream("stderr") == "raw err\n"


def test_input_and_getpass_ask_the_user(kernel, guard):
    kernel.ok("from getpass import getpass\nimport getpass as module")
    cell = "name, secret, again = input('Name? '), getpass('Key? '), module.getpass()"
    reply = guard(cell, answers=["Ada", "hush", "twice"])
    asked = [(request["prompt"], request["password"]) for request in reply.of("input_request")]
    assert asked[:2] == [("Name? ", False), ("Key? ", True)] and asked[2][1]
    assert kernel.value("name, secret, again") == ("Ada", "hush", "twice") and "hush" not in reply.text


def test_input_fails_as_it_does_unguarded_where_nobody_can_answer(kernel, guard):
    assert guard("input()", fails=True).error == kernel.run("input()").error == "StdinNotImplementedError"


def test_clear_output_clears_and_the_report_still_comes(guard):
    reply = guard("from IPython.display import clear_output\nprint('old')\nclear_output(wait=True)\nprint('new')")
    kinds = [content.get("text", kind) for kind, content in reply.messages if kind in ("stream", "clear_output")]
    assert "".join(kinds) == "old\nclear_outputnew\n" and "Finished" in reply.text.partition("new\n")[2]


@needs("tqdm")
@pytest.mark.parametrize("module", ["tqdm.auto", "tqdm.notebook"])
def test_progress_bars_are_widgets_that_fill(kernel, guard, module):
    reply = guard(f"from {module} import tqdm\nbar = tqdm(range(3), desc='epochs')\nfor _ in bar:\n    pass")
    opened = {each["comm_id"]: each["data"]["state"] for each in reply.of("comm_open")}
    for message in reply.of("comm_msg"):
        opened[message["comm_id"]].update(message["data"].get("state", {}))
    (progress,) = [state for state in opened.values() if state["_model_name"] == "FloatProgressModel"]
    assert (progress["value"], progress["bar_style"]) == (3, "success")
    views = [each["data"] for each in reply.of("display_data") if "epochs" in each["data"].get("text/plain", "")]
    assert views[0]["application/vnd.jupyter.widget-view+json"]["model_id"] in opened
    assert kernel.value("bar.n") == 3 and not kernel.last_run()["notes"]


def test_a_widget_that_a_library_draws_is_relayed(kernel, guard):
    kernel.write(
        "meter.py",
        "def draw():\n    import ipywidgets\n    bar = ipywidgets.IntProgress()\n    display(bar)\n    bar.value = 7\n",
    )
    reply = guard("import meter\nmeter.draw()")
    assert {"value": 7} in [message["data"].get("state") for message in reply.of("comm_msg")]


def test_time_and_capture_outside(kernel, start):
    kernel.ok("items = []")
    reply = kernel.ok(f"%%time\n%%guard --start {start}\nitems.append(1)\n40 + 2")
    assert "Wall time" in reply.stdout and [each["data"]["text/plain"] for each in reply.of("execute_result")] == ["42"]
    reply = kernel.ok(f"%%capture got\n%%guard --start {start}\nitems.append(2)\nprint('hidden')\ndisplay('too')")
    assert not reply.text and kernel.value("items, got.stdout") == ([1, 2], "hidden\n")
    assert "'too'" in kernel.value("[each.data['text/plain'] for each in got.outputs]")


def test_form_lines_may_stand_above_the_magic(kernel):
    reply = kernel.run("#@title Train\n\n%%guard\nrate = 0.1 #@param\n1 / 0")
    assert reply.error == "ZeroDivisionError" and "----> 5 1 / 0" in ANSI.sub("", reply.text)
    assert kernel.value("rate") == 0.1 and "line 5" in kernel.last_run()["report"]
    assert "Wall time" in kernel.ok("#@title Timed\n%%guard\n%%time\npass").stdout
    assert kernel.ok('# a comment\nprint("""\n%%guard""")').stdout == "\n%%guard\n"


def test_pip_installs_a_package_that_both_sides_can_import(kernel):
    with zipfile.ZipFile(kernel.cwd / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "class Thing:\n    size = 3\n")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    kernel.ok("import sys\nsys.path.append('site-packages')")
    reply = kernel.guard("""
        %pip install --no-index --disable-pip-version-check --target site-packages tiny-1-py3-none-any.whl
        import tiny
        thing = tiny.Thing()
        """)
    assert "Successfully installed tiny-1" in reply.text and kernel.value("type(thing) is tiny.Thing")
    kernel.ok("sys.path.remove('site-packages')")


def test_a_server_program_answers_the_next_cell_and_can_be_stopped(kernel, guard):
    guard("""
        import subprocess, sys
        command = [sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", "0"]
        server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        port = int(server.stdout.readline().split()[5])
        """)
    kernel.ok("import http.client\nclient = http.client.HTTPConnection('127.0.0.1', port)\nclient.request('HEAD', '/')")
    assert kernel.value("client.getresponse().status, server.poll()") == (200, None)
    assert kernel.value("server.terminate(), server.wait(), server.stdout.close()") == (None, -15, None)


def test_a_server_thread_outlives_a_cell_that_also_works(kernel, guard):
    guard("""
        import http.server, os, threading
        class Once(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(204)
                self.end_headers()
                threading.Thread(target=server.shutdown).start()
        for _ in range(2):
            pid = os.getpid()
        server = http.server.HTTPServer(("127.0.0.1", 0), Once)
        port = server.server_port
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        """)
    assert "`server` holds" in kernel.last_run()["report"]
    assert "%%guard" in kernel.run("server.shutdown()").text, "a copy that is not serving must not hang"
    kernel.ok("import http.client\nclient = http.client.HTTPConnection('127.0.0.1', port)\nclient.request('GET', '/')")
    assert kernel.value("client.getresponse().status") == 204
    pid = kernel.value("pid")
    wait_until(lambda: not is_alive(pid), "the cell's process ends with its server")


COLAB = {
    "userdata": """
        import os
        class SecretNotFoundError(Exception):
            def __init__(self, key):
                super().__init__(f"Secret {key} does not exist.")
        def get(key):
            if key != "TOKEN":
                raise SecretNotFoundError(key)
            return os.getpid()
        """,
    "drive": "import os\ndef mount(path, force_remount=False):\n    print('Mounted at', path, os.getpid())\n",
    "files": "import os\ndef upload():\n    return {'a.txt': b'%d' % os.getpid()}\n",
    "output": "import os\ndef eval_js(script):\n    return [script, os.getpid()]\n",
}
ON_THE_PATH = "import os, sys\nsys.path.append(os.path.abspath('site-packages'))"
INJECTED = """
import pathlib, sys, types
colab = sys.modules["google.colab"] = types.ModuleType("google.colab")
for path in pathlib.Path("site-packages/google/colab").glob("[a-z]*.py"):
    module = sys.modules[f"google.colab.{path.stem}"] = types.ModuleType(f"google.colab.{path.stem}")
    exec(path.read_text(), vars(module))
    setattr(colab, path.stem, module)
sys.modules.setdefault("google", types.ModuleType("google")).colab = colab
"""


@pytest.mark.parametrize("install", [ON_THE_PATH, INJECTED], ids=["on the path", "injected"])
def test_colab_calls_are_made_by_the_kernel(new_kernel, install):
    kernel = new_kernel()
    package = kernel.cwd / "site-packages/google/colab"
    package.mkdir(parents=True)
    for name, source in {"__init__": "", **COLAB}.items():
        (package / f"{name}.py").write_text(textwrap.dedent(source))
    kernel.ok(install + "\nfrom google.colab import userdata, drive, files\nfrom google.colab.output import eval_js")
    kernel.ok("def token():\n    return userdata.get('TOKEN')\ntools = {'upload': files.upload}")
    pid = kernel.process.pid
    for start in ("fork", "spawn"):
        reply = kernel.guard(
            """
            from google.colab.drive import mount
            mount("drive", force_remount=True)
            answers = token(), tools["upload"](), eval_js("1")
            try:
                userdata.get("OTHER")
            except Exception as error:
                print(type(error).__name__, error)
            """,
            f"--start {start}",
        )
        assert kernel.last_run()["attempts"][0]["start"] == start
        assert kernel.value("answers") == (pid, {"a.txt": b"%d" % pid}, ["1", pid])
        assert reply.stdout == f"Mounted at drive {pid}\nSecretNotFoundError Secret OTHER does not exist.\n"
        assert kernel.value("mount is drive.mount")


CELLS = ["%load_ext colabguard\nitems = [1]", "%%guard\nitems.append(2)\nprint('inside')\nitems", "print(_ is items)"]


def run_module(tmp_path, *arguments, **options):
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path / "ipython"), "TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_terminal_ipython(tmp_path):
    cells = [*CELLS, "%%guard --start spawn\nitems.append(input('Name? '))\nitems"]
    script = "\n".join(f"get_ipython().run_cell({cell!r}, store_history=True);" for cell in cells)
    done = run_module(tmp_path, "-m", "IPython", "--no-banner", "-c", script, input="Ada\n")
    text = ANSI.sub("", done.stdout)
    assert "inside\n" in text and "]: [1, 2]\n" in text and "True\n" in text and "[1, 2, 'Ada']" in text
    assert text.count("Finished") == 2 and "Traceback" not in text + done.stderr


@pytest.mark.parametrize(
    "command",
    [
        pytest.param("nbconvert --to notebook --execute in.ipynb --output out.ipynb", id="nbconvert"),
        pytest.param("papermill in.ipynb out.ipynb -k python3 -l python", id="papermill", marks=needs("papermill")),
    ],
)
def test_notebook_runners(tmp_path, command):
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS))), tmp_path / "in.ipynb")
    run_module(tmp_path, "-m", *command.split())
    _, guarded, after = (cell.outputs for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells)
    assert [each.text for each in (*guarded, *after) if each.output_type == "stream"] == ["inside\n", "True\n"]
    assert [each.data["text/plain"] for each in guarded if each.output_type == "execute_result"] == ["[1, 2]"]
    assert "Finished" in json.dumps(guarded)


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_elsewhere_the_cell_runs_unguarded_with_a_notice(tmp_path, platform):
    script = f"""
        import sys, psutil, subprocess, shutil, tempfile
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("1 / 0"), print("begins")
        sys.platform = {platform!r}
        if sys.platform == "win32":
            sys.modules.update(fcntl=None, termios=None, resource=None)
        for cell in {CELLS!r}:
            assert shell.run_cell(cell, store_history=True).success
        assert type(shell.run_cell("%%guard\\nitems.append(3)\\n[][0]").error_in_exec) is IndexError
        assert shell.user_ns["items"] == [1, 2, 3] and shell.run_cell("%guard").success
        """
    done = run_module(tmp_path, "-c", textwrap.dedent(script))
    text = ANSI.sub("", done.stdout).partition("begins")[2]
    assert done.stderr.count("needs Linux") == 2 and "inside\n" in text and "True\n" in text
    assert text.count("IndexError: ") == 1
