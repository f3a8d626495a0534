"""Makes the logs under logs/real by really failing. Run it with the names of some cases, or none for all.

Memory failures come from absurd sizes and resource limits, so none of them strains the machine. The logs under
logs/written stand for what needs a GPU, a TPU or Colab, and follow the wording in the libraries' sources.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

LOGS = Path(__file__).parent / "logs"
PYTHON = "exec python train.py"
IPYTHON = 'exec python -m IPython --no-banner --HistoryManager.enabled=False --colors=linux -c "$(cat train.py)"'
STEPS = "for step in range(1, 5):\n    print(f'step {step}/4 loss {1 / step:.3f}')\n"
HUGE = "import numpy as np\ndef load():\n    return np.ones((10**6, 10**8))\n"
LOADER = """import ctypes, os, signal, torch
class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        {}
for batch in torch.utils.data.DataLoader(Samples(), batch_size=2, num_workers=1):
    pass
"""
CHILD = "import subprocess, sys\nsubprocess.run([sys.executable, '-c', {!r}], check=True)"
CPP = "g++ -x c++ train.py -o tool && ./tool; exit $?"

# name: (cause, whether it is a trap, the text of train.py, and optionally the command that runs it)
CASES = {
    "numpy_huge": ("host_oom", False, HUGE + "load()"),
    "numpy_ipython": ("host_oom", False, HUGE + "load()", IPYTHON),
    "bare_memory_error": ("host_oom", False, "data = bytearray(10**15)"),
    "mmap_enomem": ("host_oom", False, "import mmap\nmmap.mmap(-1, 10**15)"),
    "arrow_huge": ("host_oom", False, "import pyarrow\npyarrow.allocate_buffer(10**15)"),
    "torch_allocator": ("host_oom", False, "import torch\nx = torch.ones(10**7, 10**7)"),
    "tensorflow_cpu": ("host_oom", True, "import tensorflow as tf\ntf.random.normal((10**7, 10**7))"),
    "jax_cpu": ("host_oom", True, "import jax.numpy as jnp\nprint(jnp.ones((10**7, 10**7)).sum())"),
    "cpp_bad_alloc": ("host_oom", True, "#include <vector>\nint main() { std::vector<char> v(1UL << 50); }", CPP),
    "wrapped_oom": (
        "host_oom",
        True,
        HUGE + "try:\n    load()\nexcept Exception as error:\n    raise ValueError('bad dataset') from error",
    ),
    "pool_oom": (
        "host_oom",
        False,
        HUGE + "import concurrent.futures as f\nf.ProcessPoolExecutor(1).submit(load).result()",
    ),
    "child_oom": ("host_oom", True, CHILD.format("bytearray(10**15)")),
    "worker_killed": ("host_oom", False, LOADER.format("os.kill(os.getpid(), signal.SIGKILL)")),
    "worker_allocator": ("host_oom", False, LOADER.format("return torch.ones(10**7, 10**7)")),
    "shell_killed": ("host_oom", False, STEPS + "import os\nos.kill(os.getpid(), 9)", "python train.py; exit $?"),
    "worker_bus_error": ("shm_full", False, LOADER.format("os.kill(os.getpid(), signal.SIGBUS)")),
    "worker_segfault": ("native_crash", True, LOADER.format("ctypes.string_at(0)")),
    "segfault": ("native_crash", False, "import ctypes\nctypes.string_at(0)", "exec python -X faulthandler train.py"),
    "segfault_silent": ("native_crash", False, STEPS + "import ctypes\nctypes.string_at(0)"),
    "abort": ("native_crash", False, "import os\nos.abort()", "exec python -X faulthandler train.py"),
    "child_segfault": ("native_crash", False, CHILD.format("import ctypes; ctypes.string_at(0)")),
    "cpp_out_of_range": ("native_crash", True, "#include <vector>\nint main() { std::vector<int>().at(3); }", CPP),
    "double_free": (
        "native_crash",
        True,
        "#include <cstdlib>\nint main() { void *volatile p = malloc(8); free(p); free(p); }",
        CPP,
    ),
    "segfault_after_caught_oom": (
        "native_crash",
        True,
        HUGE + "import ctypes, traceback\ntry:\n    load()\nexcept MemoryError:\n    traceback.print_exc()\n"
        f"{STEPS}ctypes.string_at(0)",
    ),
    "sigkill": ("killed", True, STEPS + "import os\nos.kill(os.getpid(), 9)"),
    "sigterm": ("killed", False, STEPS + "import os\nos.kill(os.getpid(), 15)"),
    "timeout_command": ("timed_out", False, "", "echo loading; timeout 0.1 sleep 5"),
    "interrupt": ("interrupted", False, STEPS + "import signal\nsignal.default_int_handler(2, None)"),
    "disk_full": ("disk_full", False, "with open('/dev/full', 'w') as file:\n    file.write('weights')"),
    "disk_full_torch": ("disk_full", True, "import torch\ntorch.save(torch.ones(10**5), '/dev/full')"),
    "disk_full_cp": ("disk_full", False, "x = 1", "cp train.py /dev/full"),
    "missing_module": ("environment", False, "import albumentations_extra"),
    "missing_command": ("environment", False, "", "ffmpeg7 -i video.mp4"),
    "no_cuda": ("environment", True, "import torch\ntorch.ones(1).cuda()"),
    "refused": (
        "environment",
        False,
        "import socket, urllib.request\nclosed = socket.socket()\nclosed.bind(('127.0.0.1', 0))\n"
        "opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))\n"
        "opener.open(f'http://127.0.0.1:{closed.getsockname()[1]}/data.zip')",
    ),
    "open_files": ("environment", True, "files = [open(__file__) for _ in range(99)]", "ulimit -n 32; " + PYTHON),
    "typo": ("user_error", False, "batch_size = 8\nprint(batchsize)"),
    "typo_ipython": ("user_error", False, "def train():\n    print(batchsize)\ntrain()", IPYTHON),
    "syntax": ("user_error", False, "for x in range(3)\n    pass"),
    "missing_file": ("user_error", False, "open('data/train.csv')"),
    "bad_flag": ("user_error", True, "import argparse\nargparse.ArgumentParser().parse_args(['--batch-size', '8'])"),
    "recursion": ("user_error", True, "def f():\n    return f()\nf()"),
    "shape_mismatch": ("user_error", False, "import torch\ntorch.nn.Linear(4, 2)(torch.ones(8, 5))"),
    "target_batch_size": (
        "user_error",
        True,
        "import torch\ntorch.nn.functional.cross_entropy(torch.ones(64, 3), torch.zeros(32).long())",
    ),
    "worker_key_error": ("user_error", False, LOADER.format("return {}['label']")),
    "keras_shape": (
        "user_error",
        True,
        "import keras, numpy as np\nmodel = keras.Sequential([keras.layers.Dense(3)])\n"
        "model.compile('sgd', 'sparse_categorical_crossentropy')\nmodel.fit(np.ones((8, 2)), np.full(8, 7))",
    ),
    "negative_size": ("user_error", True, "import numpy as np\nnp.zeros((-4, 10**12))"),
    "typo_in_oom_handler": ("user_error", True, HUGE + "try:\n    load()\nexcept MemoryError:\n    gc.collect()"),
    "missing_file_in_oom_handler": (
        "user_error",
        True,
        HUGE + "try:\n    load()\nexcept MemoryError:\n    open('small.npy')",
    ),
    "oom_in_source_line": ("user_error", True, "text = 'fine'\nassert 'CUDA out of memory' in text"),
    "oom_as_key": ("user_error", True, "{}['CUDA out of memory']"),
    "error_after_caught_oom": (
        "user_error",
        True,
        HUGE + "import traceback\ntry:\n    load()\nexcept MemoryError:\n    traceback.print_exc()\nint('ten')",
    ),
    "nan_then_metric": (
        "diverged",
        False,
        STEPS + "print('step 5/9 loss nan\\nstep 6/9 loss nan')\nfrom sklearn.metrics import r2_score\n"
        "r2_score([1, 2], [float('nan')] * 2)",
    ),
    "nan_then_oom": ("host_oom", True, HUGE + "print('step 5 loss nan\\nstep 6 loss nan')\nload()"),
    "nan_recovered_then_error": ("user_error", True, "print('step 0/4 loss nan')\n" + STEPS + "int('ten')"),
    "oom_under_bars": (
        "host_oom",
        True,
        HUGE + "from tqdm import tqdm\nepochs, steps = tqdm(total=3), tqdm(total=50, desc='Epoch 1')\n"
        "steps.set_postfix(loss=0.5)\nload()",
    ),
    "caught_oom": (
        "unknown",
        True,
        HUGE + "import traceback\ntry:\n    load()\nexcept MemoryError:\n    traceback.print_exc()\n" + STEPS,
    ),
    "healthy": ("unknown", False, STEPS),
    "plain_exit": ("unknown", True, "import sys\nsys.exit('batch size 64 must be a multiple of the 6 shards')"),
    "darknet_missing_cfg": ("user_error", True, "", "echo > obj.data; exec darknet detector train obj.data yolo.cfg"),
    "logged_then_exit": (
        "host_oom",
        True,
        HUGE + "import logging, sys\ntry:\n    load()\nexcept Exception:\n    logging.exception('run failed')\n"
        "    print('skipping the upload')\n    sys.exit(1)",
    ),
    "caught_then_bad_setting": (
        "unknown",
        True,
        HUGE + "import sys, traceback\ntry:\n    load()\nexcept MemoryError:\n    traceback.print_exc()\n"
        "print('using the small table')\nsys.exit('error: the fold must be between 1 and 5')",
    ),
    "thread_oom": (
        "user_error",
        True,
        HUGE + "import threading\nt = threading.Thread(target=load)\nt.start()\nt.join()\nprint(total)",
    ),
    "task_group_oom": (
        "host_oom",
        False,
        HUGE + "import asyncio\nasync def work():\n    load()\nasync def main():\n"
        "    async with asyncio.TaskGroup() as group:\n        group.create_task(work())\nasyncio.run(main())",
    ),
    "joblib_killed": (
        "host_oom",
        False,
        "import joblib, signal\njoblib.Parallel(2)(joblib.delayed(signal.raise_signal)(9) for _ in range(2))",
    ),
    "joblib_segfault": (
        "native_crash",
        True,
        "import ctypes, joblib\njoblib.Parallel(2)(joblib.delayed(ctypes.string_at)(0) for _ in range(2))",
    ),
    "pandas_product": ("host_oom", False, "import pandas as pd\npd.MultiIndex.from_product([range(10**5)] * 3)"),
    "sparse_to_dense": ("host_oom", False, "import scipy.sparse as s\ns.coo_matrix((10**7, 10**7)).toarray()"),
    "sort_rlimit": ("host_oom", False, "", "ulimit -v 50000; head -c 99M /dev/zero | sort"),
    "note_mentions_oom": (
        "user_error",
        True,
        "raise ValueError('batch_size must be even (lower it if you see CUDA out of memory)')",
    ),
    "pickle_truncated": ("user_error", False, "import pickle\npickle.loads(pickle.dumps(list(range(99)))[:50])"),
    "file_size_limit": ("disk_full", True, "open('a', 'wb').write(bytes(10**6))", "ulimit -f 8; " + PYTHON),
    "keras_oom": (
        "host_oom",
        True,
        "import keras, numpy as np\nlayers = keras.layers\n"
        "model = keras.Sequential([layers.UpSampling2D(10**6), layers.GlobalMaxPool2D(), layers.Dense(1)])\n"
        "model.compile('sgd', 'mse')\nmodel.fit(np.ones((8, 4, 4, 1)), np.ones(8))",
    ),
    "anomaly_nan": (
        "diverged",
        False,
        "import torch\ntorch.autograd.set_detect_anomaly(True)\n(-torch.ones(1, requires_grad=True)).sqrt().backward()",
    ),
    "pyplot_huge": ("user_error", True, "import matplotlib.pyplot as p\np.figure(figsize=(10**6, 1)).savefig('a.png')"),
}


def run(source, command=PYTHON):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(source + "\n")
        path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
        done = subprocess.run(
            ["bash", "-c", f"ulimit -c 0; {command}"],
            cwd=folder,
            env={"PATH": path, "HOME": folder, "PYTHONUNBUFFERED": "1", "LANG": "C.UTF-8"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=300,
        )
        log = done.stdout.decode().replace(folder, "/content")
    for prefix in (sys.prefix, sys.base_prefix):
        log = log.replace(f"{prefix}/lib/", "/usr/local/lib/").replace(f"{prefix}/bin/", "/usr/local/bin/")
    return re.sub(r"(?m)^Extension modules: .*", "Extension modules: ...", log), done.returncode


def main(names):
    labels = json.loads((LOGS / "labels.json").read_text())
    for name in names or CASES:
        cause, trap, *program = CASES[name]
        log, exit_code = run(*program)
        (LOGS / "real" / f"{name}.txt").write_bytes(log.encode())
        labels["logs"][f"real/{name}"] = {"cause": cause, "exit_code": exit_code, "trap": trap}
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(label)}" for name, label in sorted(labels["logs"].items()))
    (LOGS / "labels.json").write_text(f'{{"version": 1, "labels": "model-labelled", "logs": {{\n{rows}\n}}}}\n')


if __name__ == "__main__":
    main(sys.argv[1:])
