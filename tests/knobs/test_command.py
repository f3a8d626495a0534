import os
import random
import shlex

import pytest

from colabguard.knobs.command import fit_argv, fit_command, preview
from colabguard.knobs.programs import spans_nodes
from colabguard.records import events


@pytest.mark.parametrize(
    "command",
    [
        "python train.py --batch-size @ --img 64",
        "python train.py --batch_size=@ --val_batch_size=64",
        "python train.py -b @",
        "./trainer -b@",
        "yolo train batch=@ imgsz=64",
        "python -m app data.batch_size=@ +model.bs=@ eval.batch_size=64",
        "python train_net.py SOLVER.IMS_PER_BATCH @",
        "BATCH_SIZE=@ python train.py",
        "export BATCH_SIZE='@'\npython train.py",
        "cd 'a b' && time python train.py \\\n  --batch \"@\" 2>&1 | tee log  # --batch 64",
        "for s in 1 2; do nohup python t.py --seed $(( s + (1) )) --bs @ > 'a;b' & done",
        "cat > a <<'END'\npython t.py --batch 64 '\nEND\npython t.py --batch @",
        "bash -c 'python t.py --batch @'",
        "torchrun --nproc_per_node 2 t.py --batch-size @",
    ],
)
def test_a_flag_is_lowered_and_nothing_else_changes(attempt, command):
    written = command.replace("@", "64")
    first = attempt()
    assert fit_command(written, ".", first.probe) == written and first.knobs
    assert fit_command(written, ".", attempt((64, 8)).probe) == command.replace("@", "8")


@pytest.mark.parametrize(
    "command",
    [
        "git clone -b 64 url; cut -b 64 f; split -b 64 f; wget -b 64; od -b 64",
        "echo batch=64 --batch-size 64",
        "sed -i 's/batch=64/batch=32/' a.yaml && grep batch=64 a.yaml; cp a.yaml b.yaml; cat a.yaml",
        "dd if=a of=b bs=64",
        "trainer -o a.yaml --output-file=a.yaml --save_config a.yaml",
        "python -m pip install x --batch 64",
        "python beam.py -b 64",
        "python t.py --batch-size -1 --max_batches 64 --name 'batch=64 run' > a.yaml",
    ],
)
def test_look_alikes_are_left_alone(attempt, write, command):
    write("a.yaml", "batch_size: 64\n")
    write("beam.py", "parser.add_argument('-b', '--beam', type=int)")
    retry = attempt((64, 8))
    assert fit_command(command, os.getcwd(), retry.probe) == command
    assert not retry.knobs


def test_any_text_comes_back_unchanged_on_a_first_attempt(attempt):
    pieces = [
        *"'\"`\\(){}$;|&<>#\n\0 é*~=",
        "<<",
        "$(",
        "${",
        "$'",
        "bash ",
        "-c ",
        "cd ",
        "python ",
        ". ",
        "-m",
        "a.yaml",
    ]
    pieces += ["--batch 64", "bs=64", "./", "env ", "srun ", "-N", "-b ", "a.py ", "9" * 5000]
    probe, chance = attempt().probe, random.Random(0)
    for _ in range(3000):
        text = "".join(chance.choices(pieces, k=chance.randrange(12)))
        assert fit_command(text, os.getcwd(), probe) == text


@pytest.mark.parametrize("spelling", ["'my configs/run.yaml'", "--config=my\\ configs/run.yaml", '"$C/run.yaml"'])
def test_a_config_is_replaced_by_a_copy_with_its_name_and_neighbours(attempt, write, spelling):
    original = write("repo/my configs/run.yaml", "base: ../base.yaml\nbatch_size: 64\n")
    write("repo/base.yaml", "lr: 1\n")
    retry = attempt((64, 8))
    command = fit_command(f"(cd /); cd repo; C='my configs'; trainer {spelling}", os.getcwd(), retry.probe)
    copy = shlex.split(command)[-1].removeprefix("--config=")
    assert copy.startswith(str(retry.folder)) and os.path.basename(copy) == "run.yaml"
    with open(copy) as file, open(os.path.join(os.path.dirname(copy), "../base.yaml")) as base:
        assert (file.read(), base.read()) == ("base: ../base.yaml\nbatch_size: 8\n", "lr: 1\n")
    assert "64" in original.read_text()


@pytest.mark.parametrize("runner", ["python -u", "mpirun -n 2 python", "python -m cProfile", "pytest", "uv run"])
def test_a_script_is_never_taken_for_a_config(attempt, write, runner):
    write("train.py", "batch_size = 64")
    argv = [*runner.split(), "train.py"]
    assert fit_argv(argv, os.getcwd(), attempt((64, 8)).probe) == argv


@pytest.mark.parametrize("runner", ["bash tools/train.sh", "bash -eo pipefail tools/train.sh", "tools/train.sh"])
def test_a_shell_script_is_fitted_under_its_own_name(attempt, write, runner):
    text = '#!/usr/bin/env bash\nBATCH_SIZE=64\necho "$0" "${BASH_SOURCE[0]}" "$1" $BATCH_SIZE $LINENO\n'
    script = write("tools/train.sh", text)
    script.chmod(0o755)
    retry = attempt((64, 8))
    assert retry.output(f"{runner} 'a b'") == "tools/train.sh tools/train.sh a b 8 3"
    assert retry.changes == {("BATCH_SIZE", "tools/train.sh, line 2", 64, 8)}
    assert script.read_text() == text


def test_scripts_that_source_and_call_each_other(attempt, write):
    write("sizes.sh", "export BS=64\n")
    write("run.sh", "source sizes.sh\nif false; then bash run.sh; fi\necho $BS\n")
    assert attempt((64, 8)).output("bash run.sh") == "8"


@pytest.mark.parametrize(
    "command, environ, expected",
    [
        ("torchrun --nnodes=2 t.py", {}, True),
        ("python -m torch.distributed.run --nnodes 1:4 t.py", {}, True),
        ("accelerate launch --num_machines 2 t.py", {}, True),
        ("deepspeed --num_nodes 3 t.py", {}, True),
        ("srun -N2 python t.py", {}, True),
        ("python t.py", {"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, True),
        ("torchrun --nnodes=1 --nproc_per_node 8 t.py --num_nodes 100", {}, False),
        ("python graph.py --num_nodes 100", {}, False),
        ("python t.py", {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"}, False),
    ],
)
def test_jobs_of_several_nodes(attempt, monkeypatch, command, environ, expected):
    assert spans_nodes(command.split(), environ) == expected
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    first = attempt()
    fit_command(command, ".", first.probe)
    assert bool(first.events(events.SpansNodes)) == expected


def test_a_preview_reads_everything_and_runs_nothing(attempt, write):
    write(
        "repo/train.py",
        "from lib import data\nopen('ran', 'w')\nopen('own.json')\n"
        "p.add_argument('-j', '--workers', default=6)\np.add_argument('--batch-size', default=128)\n",
    )
    write("repo/lib/data.py", "from .sizes import *\n")
    write("repo/lib/sizes.py", "VAL_BS = 14\n")
    write("repo/own.json", '{"prefetch": 3}')
    write("repo/run.yaml", "test:\n  batch: 2\n")
    first = attempt()
    preview("cd repo && python train.py --batch-size 64 --config run.yaml", os.getcwd(), first.probe)
    assert first.knobs == {
        ("--batch-size", "train", 64),
        ("--workers", "train", 6),
        ("VAL_BS", "eval", 14),
        ("prefetch", "train", 3),
        ("test.batch", "eval", 2),
    }
    assert not os.path.exists("repo/ran")
