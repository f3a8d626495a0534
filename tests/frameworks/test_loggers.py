"""TensorBoard writers and wandb runs, across guarded and unguarded cells."""

import importlib.util

import pytest


def needs(name):
    return pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"needs {name}")


@needs("tensorboard")
def test_a_summary_writer_loses_no_event(new_kernel, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise ImportError")  # TensorBoard would load it in every process
    kernel = new_kernel(env={"PYTHONPATH": str(tmp_path)})
    kernel.ok("""
        import glob
        from torch.utils.tensorboard import SummaryWriter
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        def steps(folder):
            return [event.step for event in EventAccumulator(folder).Reload().Scalars("loss")]
    """)
    cell = """
        made = SummaryWriter("made")
        made.add_scalar("loss", 0.5, 0)
        SummaryWriter("unnamed").add_scalar("loss", 0.5, 0)
    """
    kernel.guard(cell, "--start fork")
    assert not kernel.last_run()["notes"]
    kernel.ok("made.add_scalar('loss', 0.5, 1); writer = SummaryWriter('early'); writer.add_scalar('loss', 0.5, 0)")
    for step, start in enumerate(("spawn", "fork"), 1):
        kernel.guard(f"writer.add_scalar('loss', 0.5, {2 * step - 1})", f"--start {start}")
        run = kernel.last_run()
        assert (run["attempts"][0]["start"], run["notes"]) == (start, [])
        kernel.ok(f"writer.add_scalar('loss', 0.5, {2 * step}); writer.flush()")
    assert kernel.value("steps('early'), steps('made'), steps('unnamed')") == ([0, 1, 2, 3, 4], [0, 1], [0])
    assert kernel.value("len(glob.glob('early/*'))") == 1


@needs("wandb")
def test_a_wandb_run_goes_on_across_cells(new_kernel, tmp_path):
    folders = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CONFIG", "CACHE", "DATA")}
    kernel = new_kernel(env={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **folders})

    def logged(name, run_id):
        return any(name.encode() in each.read_bytes() for each in kernel.cwd.glob(f"wandb/*/run-{run_id}.wandb"))

    kernel.ok("import wandb")
    kernel.guard("""
        with wandb.init(id="whole", config={"rate": 2}) as whole:
            whole.log({"in_whole": 1})
        run = wandb.init(id="open", config={"rate": 3})
        config = wandb.config
        wandb.log({"in_first": 1})
    """)
    run = kernel.last_run()
    assert run["attempts"][0]["start"] != "kernel" and not run["notes"], run["report"]
    assert kernel.value("whole.id, whole.config.rate, run is wandb.run, config.rate") == ("whole", 2, True, 3)
    kernel.ok("wandb.log({'in_kernel': 1})")
    for step, start in ((7, "fork"), (9, "spawn")):
        cell = f"""
            run.log({{"in_second": 1}}, step={step})
            wandb.config.{start} = config.rate + 1
            wandb.summary["best"] = {step}
            same = run.dir, config is wandb.config
        """
        reply, run = kernel.guard(cell, f"--start {start}"), kernel.last_run()
        assert run["attempts"][0]["start"] == start and not run["notes"] and "wandb" not in reply.text, reply.text
        observed = kernel.value(f"run.step, run.summary['best'], config.{start}, same == (run.dir, True)")
        assert observed == (step, step, 4, True), kernel.value("same, run.dir")

    kernel.ok("config.batch_size = batch_size = 64")
    kernel.guard("""
        with run:
            run.log({f"at_{batch_size}": 1})
            if batch_size > 40:
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    """)
    assert "config still has batch_size = 64" in kernel.last_run()["report"]
    assert kernel.value("wandb.run, run._is_finished") == (None, True) and logged("at_32", "open")

    kernel.ok("curve = wandb.init(id='curve')")
    kernel.guard("""
        batch_size = 64
        def train():
            for step in range(5):
                if step == 3 and batch_size > 40:
                    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
                wandb.log({"loss": step})
        train()
    """)
    assert "the wandb run curve cannot be taken back, so its last 3 rows stay" in kernel.last_run()["report"]
    assert kernel.value("curve.step, curve.finish()") == (5, None)

    kernel.ok("old = wandb.init(id='old')")
    kernel.guard("old.log({'in_old': 1}); new = wandb.init(id='new'); wandb.log({'in_new': 1})")
    assert kernel.value("old._is_finished, new is wandb.run, new.id") == (True, True, "new")
    kernel.ok("new.finish(); wandb.teardown()")
    assert logged("in_old", "old") and logged("in_new", "new")
    assert logged("in_whole", "whole") and all(logged(name, "open") for name in ("in_first", "in_kernel", "in_second"))
