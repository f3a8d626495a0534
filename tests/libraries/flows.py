"""The getting-started flow of each library in flows.ipy, unguarded and under every start method.

`make test-libraries` runs this file, which pytest does not collect by itself. The cases are written as those of
test_differential.py are. What a cell prints is not compared, since it is full of times and progress bars.
"""

import shutil
from pathlib import Path

import pytest
from state.test_differential import METHODS, first_difference, play, read_cases

HERE = Path(__file__).parent
CASES = list(read_cases(HERE))

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def offline_kernel(new_kernel, tmp_path, monkeypatch):
    import matplotlib

    (tmp_path / "Ultralytics").mkdir()
    font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    shutil.copy(font, tmp_path / "Ultralytics/Arial.ttf")  # or it would download one
    monkeypatch.setenv("PYTHONPATH", str(HERE.parent / "state"))
    monkeypatch.setenv("PYTHONPATH", str(HERE.parents[1]), prepend=":")
    yolo = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}
    hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(tmp_path)}
    return new_kernel(env={**yolo, **hub, "WANDB_MODE": "disabled", "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"})


@pytest.mark.parametrize("case", CASES)
def test_all_that_the_training_cell_leaves_is_as_unguarded(case, offline_kernel):
    guarded = {method: play(offline_kernel, case, method) for method in METHODS}
    expected, _ = play(offline_kernel, case, None)
    differences = []
    for method, (observed, run) in guarded.items():
        notes = [note for note in run["notes"] if "a fork could hang" not in note]
        named = [] if method == "kernel" else case.flags.get("lost", "").split()
        if [note.split("`")[1:2] for note in notes] != [[name] for name in named]:
            differences.append((method, notes))
        for name in {**expected, **observed}.keys() - {"cell"}:
            if observed.get(name) != expected.get(name):
                differences.append((method, name, first_difference(observed.get(name), expected.get(name))))
    assert not differences, "\n".join(map(str, differences))
    offline_kernel.assert_tidy()


def test_a_rescued_ultralytics_run_saves_into_the_folder_that_it_was_given(offline_kernel):
    (case,) = (each.values[0] for each in CASES if each.values[0].name == "ultralytics")
    offline_kernel.ok(case.setup)
    offline_kernel.ok("""
        def fill_up(trainer):
            if trainer.batch_size > 2:
                raise MemoryError
        model.add_callback("on_train_start", fill_up)
        os.makedirs("runs/exp")
    """)
    offline_kernel.guard(case.cell)
    assert len(offline_kernel.causes()) > 1
    runs = offline_kernel.cwd / "runs"
    assert sorted(each.name for each in runs.iterdir()) == ["exp", "exp-2"]
    assert list(runs.glob("*/weights/best.pt")) == [runs / "exp-2/weights/best.pt"]
