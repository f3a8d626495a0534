"""Shell commands and scripts under guard, and the command line."""

import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

TRAIN = """
import argparse, json, sys
parser = argparse.ArgumentParser()
parser.add_argument("-b", "--batch-size", type=int, default=128)
size = parser.parse_args().batch_size
if size > 40:
    raise RuntimeError(f"CUDA out of memory. Tried to allocate {size * 20}.00 MiB")
open("used", "a").write(f"{size} ")
"""


def used(folder):
    return [int(word) for word in (folder / "used").read_text().split()]


@pytest.mark.parametrize(
    "cell",
    [
        "!echo a | grep b",
        "!yes | head -1",
        "!python -c 'while True: print(1)' | head -1",
        "!false || true",
        "!false | cat || true",
        "!sh -c 'kill -9 $$' | tee log >/dev/null || true; echo next",
        "!sh -c 'kill -9 $$' || echo handled",
        "!sh -c 'kill -9 $$' || { echo  handled >&2; }",
        "!sh -c 'kill -9 $$' && echo fine || echo handled | cat",
        "!if false; then echo no; fi",
        "lines = get_ipython().getoutput('false')",
        "!mkdir -p a/b && cd $_ && test $(basename $PWD) = b",
        "!test -t 1",
    ],
)
def test_what_is_no_failure(kernel, cell):
    assert "went on" not in kernel.guard(cell).text


def test_an_earlier_failure_gets_a_note_and_the_last_one_fails_the_cell(kernel):
    assert "'mkdir .' ended with status 1" in kernel.guard("!mkdir .\ndone = True").text
    assert kernel.value("done, _exit_code") == (True, 1)
    assert kernel.guard("kept = 1\n!ls missing | cat", fails=True).error == "CommandFailed"
    assert kernel.value("kept") == 1 and len(kernel.causes()) == 1


def test_a_death_inside_a_pipe_fails_the_cell_at_once(kernel):
    kernel.write("crash.py", "import ctypes\ndef load_label(): ctypes.string_at(0)\nload_label()")
    reply = kernel.guard("!python crash.py | cat; echo more\nreached = True", fails=True)
    assert kernel.causes() == ["native_crash"] and "load_label" in reply.text
    assert not kernel.value("'reached' in globals()")


def test_a_script_that_deadlocks_is_a_stall(kernel):
    kernel.write("hang.py", "import threading\ndef stuck(): threading.Event().wait()\nstuck()")
    assert "stuck()" in kernel.guard("!python hang.py", "--stall-timeout 1", fails=True).text
    assert kernel.causes() == ["stalled"]


def test_what_run_makes_from_a_module_beside_the_script_comes_back(kernel):
    (kernel.cwd / "tools").mkdir()
    kernel.write("tools/parts.py", "class Net:\n    width = 3")
    kernel.write("tools/build.py", "import parts\nmodel = parts.Net()")
    kernel.guard("%run tools/build.py")
    assert kernel.value("model.width") == 3


def test_variables_expand_where_the_command_stands(kernel, start):
    kernel.ok("outer = 'far'")
    cell = """
        def show(inner):
            !echo {inner} $outer
        show("near")
        lines = get_ipython().getoutput("echo {outer}; echo two")  # `lines = !...`, which IPython 7 on 3.13 rejects
    """
    assert kernel.guard(cell, f"--start {start}").stdout == "near far\r\n"
    assert kernel.value("list(lines)") == ["far", "two"]


def test_a_command_can_ask_a_question(kernel):
    assert "got yes" in kernel.guard("!read -r answer; echo got $answer", answers=["yes"]).stdout


def test_an_interrupt_reaches_the_command(kernel):
    cell = "!trap 'echo saving; exit' INT; touch ready; while :; do sleep 0.05; done"
    reply = kernel.guard(cell, fails=True, when={"ready": kernel.interrupt})
    assert reply.error == "KeyboardInterrupt" and "saving" in reply.stdout


@pytest.mark.parametrize(
    "cell",
    [
        "!python train.py",
        "size = 128\n!cd . && python train.py \\\n  -b {size} 2>&1 | tee log\nprint('done')",
        "!sh run.sh",
        "!python train.py > log 2>&1",
        "!python train.py; echo finished",
        "%run train.py --batch-size=128",
        "%%bash\npython -m train --batch-size 128",
        "%%time\n!python train.py",
        "import subprocess, sys\nsubprocess.run([sys.executable, 'train.py'], check=True)",
        "import subprocess\nsubprocess.run('python train.py -b 128', shell=True, capture_output=True);",
    ],
)
def test_a_script_is_rescued_however_it_is_run(kernel, cell):
    kernel.write("train.py", TRAIN)
    kernel.write("run.sh", "python train.py --batch-size 128\n")
    kernel.guard(cell)
    assert used(kernel.cwd) == [32]
    assert (kernel.cwd / "train.py").read_text() == TRAIN.lstrip()


@pytest.mark.parametrize(
    "cell",
    [
        "import subprocess\nfailed = subprocess.run(['python', 'train.py']).returncode",
        "import os\nfailed = os.system('python train.py') != 0",
        "!python train.py\nfailed = _exit_code",
        "!echo 'RuntimeError: CUDA out of memory.'; ls missing\nfailed = True",
    ],
)
def test_a_cell_that_deals_with_the_status_or_only_prints_a_failure_is_left_alone(kernel, cell):
    kernel.write("train.py", TRAIN)
    kernel.guard(cell)
    assert (kernel.value("failed"), kernel.causes()) == (1, [None])


def test_the_environment_comes_back_without_our_hooks(kernel, start):
    kernel.guard("import os\nos.environ['PYTHONPATH'] += ':/models'\n%env MINE=1", f"--start {start}")
    assert kernel.value("[os.environ.pop(name, None) for name in ('MINE', 'COLABGUARD_ATTEMPT')]") == ["1", None]
    assert "colabguard" not in kernel.value("os.environ.pop('PYTHONPATH')")


@pytest.mark.skipif(not shutil.which("darknet"), reason="needs darknet")
def test_darknet_keeps_its_batch_and_its_file_names(kernel):
    image = pytest.importorskip("PIL.Image")
    for folder in ("images", "labels", "out"):
        (kernel.cwd / folder).mkdir()
    image.new("RGB", (32, 32)).save(kernel.cwd / "images/a.jpg")
    kernel.write("labels/a.txt", "0 0.5 0.5 0.2 0.2\n")
    kernel.write("list.txt", f"{kernel.cwd}/images/a.jpg\n")
    kernel.write("set.data", "classes=1\ntrain=list.txt\nbackup=out\n")
    config = (
        "[net]\nbatch=32\nsubdivisions=1\nwidth=256\nheight=256\nchannels=3\nmax_batches=1\n"
        "[convolutional]\nfilters=24\nsize=1\nactivation=leaky\n[maxpool]\nsize=32\nstride=32\n"
        "[convolutional]\nfilters=6\nsize=1\nactivation=linear\n[region]\nanchors=1,1\nclasses=1\ncoords=4\nnum=1\n"
    )
    kernel.write("net.cfg", config)
    reply = kernel.guard("!darknet detector train set.data net.cfg", "--ram-limit 250MB")
    assert "32 images" in reply.stdout and "subdivisions" in kernel.last_run()["report"]
    assert (kernel.cwd / "out/net_final.weights").exists() and (kernel.cwd / "net.cfg").read_text() == config


def test_a_dry_run_lists_the_knobs_and_runs_nothing(kernel):
    kernel.write("train.py", TRAIN)
    kernel.ok("settings = {'num_workers': 6}")
    text = kernel.guard("ran = settings\nval_bs = 8\n!python train.py", "--dry-run").stdout
    assert all(part in text for part in ("settings['num_workers'] = 6", "val_bs = 8", "= 128", "train.py"))
    assert not kernel.value("'ran' in globals()")


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ("--ram-limit lots", "700MB"),
        ("--ram-limit 8", "8 bytes"),
        ("--start thread", "spawn"),
        ("--retries -1", "whole number"),
        ("--timeout nan", "seconds"),
        ("--batch 32", "name"),
        ("--keepbatch", "--help"),
        ("--checkpoint-dir 'open", "quotation"),
    ],
)
def test_a_bad_option_names_the_fix_and_runs_nothing(kernel, options, hint):
    reply = kernel.run(f"%%guard {options}\nran = True")
    assert hint in reply.text and not kernel.value("'ran' in globals()")


@pytest.mark.parametrize(("text", "size"), [("700MB", 700e6), ("1.5 GiB", 1.5 * 2**30), ("2g  # a comment", 2**31)])
def test_sizes_are_read_as_people_write_them(kernel, text, size):
    kernel.guard("pass", f"--ram-limit {text}")
    assert kernel.last_run()["ram_limit"] == size


@pytest.fixture
def colabguard(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)

    def run(*arguments, **options):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        command = [sys.executable, "-m", "colabguard", *arguments]
        environment = {**os.environ, "PATH": path}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, **options)

    return run


def test_the_command_line_rescues_a_script(colabguard, tmp_path):
    result = colabguard("run", "--json", "--", "python", "train.py", "-b", "80")
    assert (result.returncode, used(tmp_path)) == (0, [40])
    assert [each["cause"] for each in json.loads(result.stdout)["attempts"]] == ["gpu_oom", None]
    assert "80 -> 40" in result.stderr


@pytest.mark.parametrize(
    ("command", "status"),
    [(["sh", "-c", "exit 7"], 7), (["sh", "-c", "kill -SEGV $$"], 139), (["no-such-program"], 127)],
)
def test_the_command_line_gives_the_commands_own_status(colabguard, command, status):
    assert colabguard("run", "--", *command).returncode == status


def test_a_missing_program_is_named(colabguard):
    result = colabguard("run", "--json", "--", "no-such-program")
    assert json.loads(result.stdout)["attempts"][0]["cause"] == "environment"
    assert "no-such-program: command not found" in result.stderr


@pytest.mark.parametrize("flags", [(), ("-b", "128")])
def test_only_a_size_that_the_parser_accepts_is_tried(colabguard, tmp_path, flags):
    (tmp_path / "train.py").write_text(TRAIN.replace("default=128", "default=128, choices=[10, 30, 50, 128]"))
    assert (colabguard("run", "--", "python", "train.py", *flags).returncode, used(tmp_path)) == (0, [10])
    (tmp_path / "train.py").write_text(TRAIN.replace("default=128", "default=128, choices=[128, 256]"))
    assert "accepts no lower value" in colabguard("run", "--", "python", "train.py", *flags).stderr


def test_the_command_line_passes_input_and_output_through(colabguard):
    assert colabguard("run", "--", "cat", input="é\n").stdout == "é\n"


def test_a_retry_reads_a_file_on_standard_input_from_its_start(colabguard, tmp_path):
    (tmp_path / "rows").write_text("a\nb\n")
    with open(tmp_path / "rows") as rows:
        result = colabguard("run", "--", "sh", "-c", "wc -l; python train.py -b 80; true", stdin=rows)
    assert (result.stdout.split(), used(tmp_path)) == (["2", "2"], [40])


def test_diagnose_and_runtime(colabguard, tmp_path):
    (tmp_path / "log").write_text("OSError: [Errno 28] No space left on device\r\n", encoding="utf-16")
    assert json.loads(colabguard("diagnose", "log", "--json").stdout)["cause"] == "disk_full"
    assert "GPU memory" in colabguard("diagnose", input="RuntimeError: CUDA out of memory.").stdout
    assert "2>&1" in colabguard("diagnose", input="").stdout
    assert "cannot read gone" in colabguard("diagnose", "gone").stderr
    assert json.loads(colabguard("runtime", "--json").stdout)["cpus"] >= 1


def test_one_node_of_several_only_advises(colabguard, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    result = colabguard("run", "--", "python", "train.py")
    assert result.returncode == 1 and "every node" in result.stderr and not (tmp_path / "used").exists()


@pytest.mark.parametrize(
    ("package", "launcher"),
    [
        ("torch", "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"),
        ("accelerate", "accelerate launch --multi_gpu --num_processes 2 --main_process_port {port}"),
    ],
)
def test_all_ranks_get_the_same_size(colabguard, tmp_path, monkeypatch, package, launcher):
    import socket

    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "ranks.py").write_text(
        "import torch.distributed as group\n"
        "batch_size = 80\n"
        "group.init_process_group('gloo')\n"
        "if group.get_rank() == 1 and batch_size > 40: raise RuntimeError('CUDA out of memory.')\n"
        "group.barrier()\n"
        "open('used', 'a').write(f'{batch_size} ')\n"
    )
    result = colabguard("run", "--", *launcher.format(port=port).split(), "ranks.py")
    assert (result.returncode, used(tmp_path)) == (0, [40, 40]), result.stderr


def piped(line, **environment):
    line = line.replace("RUN", f"{sys.executable} -m colabguard run --").replace("PYTHON", sys.executable)
    return subprocess.run(["bash", "-c", line], capture_output=True, timeout=100, env={**os.environ, **environment})


def test_the_command_line_passes_bytes_through_whatever_its_own_encoding():
    data = bytes(range(256)) + "é→".encode()
    result = piped(f"RUN PYTHON -c 'import os; os.write(1, bytes.fromhex(\"{data.hex()}\"))'", PYTHONIOENCODING="ascii")
    assert (result.returncode, result.stdout) == (0, data)


@pytest.mark.parametrize("merged", ["", "2>&1"])
@pytest.mark.parametrize("endless", ["yes 1", "sh -c 'yes 1; exit $?'", "PYTHON -c 'while 1: print(1)'"])
def test_the_command_line_ends_when_its_reader_does(endless, merged):
    result = piped(f"RUN {endless} {merged} | head -1; echo ${{PIPESTATUS[0]}}")
    assert result.stdout.split() == [b"1", b"0"] and b"Failed" not in result.stderr


def test_the_command_line_says_when_its_reader_has_gone():
    assert b"read its output has ended" in piped("RUN yes | head -1").stderr


def test_a_full_disk_is_no_reader_that_has_gone():
    result = piped("RUN yes > /dev/full")
    assert result.returncode == 141 and b"No space left" in result.stderr


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("diagnose", 0),
        ("runtime", 0),
        ("--help", 0),
        ("run --dry-run -- true", 0),
        ("run --json -- true", 0),
        ("run --json -- false", 1),
        ("run -- sh -c 'echo a; exit 7'", 7),
    ],
)
def test_a_reader_that_has_gone_changes_no_status(line, status, unbuffered):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "colabguard", *shlex.split(line)]
    environment = {**os.environ, "PYTHONUNBUFFERED": unbuffered}
    with open(writing, "wb") as gone:
        assert subprocess.run(command, input=b"", stdout=gone, stderr=gone, env=environment).returncode == status


def test_diagnose_in_an_ascii_locale():
    line = "echo 'KeyError: größe' | PYTHON -m colabguard diagnose"
    result = piped(line, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert result.returncode == 0 and rb"gr\xf6\xdfe" in result.stdout


@pytest.mark.parametrize("line", ["false || true; KILLED | cat", "KILLED; false || true", "true || echo; KILLED; echo"])
def test_an_alternative_excuses_only_the_command_before_it(kernel, line):
    kernel.guard("!" + line.replace("KILLED", "sh -c 'kill -9 $$'"), "--retries 0", fails=True)
    assert kernel.causes() == ["killed"]
