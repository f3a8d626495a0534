"""Weights & Biases: a run belongs to the process that opened it.

The cell's process attaches to the kernel's open run, through wandb's service, and leaves it to the kernel to finish
that. A run that a guarded cell leaves open is finished there, and resumed in the kernel under the same id.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import wandb

from colabguard.files import journal
from colabguard.probe import Probe
from colabguard.sizing.names import kind_of
from colabguard.state.adapters import FROZEN, Adapters, Unmovable
from colabguard.system import faults

_SERVICE = "WANDB_SERVICE"
_REFUSALS = (wandb.Error, OSError, *faults.OF_VALUES)
_FACTS = ("id", "name", "project", "entity", "group", "job_type", "tags", "notes")
_left_open: dict[str, Any] = {}  # by a cell that is returning: its "run", its "config" and how to "reopen" it
_borrowed: dict[str, Any] = {}  # from the kernel: the "run", its "owner", and once it is finished its "exit_code"


def kernel_bound() -> str | None:
    return "a wandb run copies what TensorBoard logs" if _is_open() and wandb.patched["tensorboard"] else None


def is_spare_thread(thread: threading.Thread) -> bool:
    """True for wandb's threads: it notices a fork, and connects to its service again."""
    module = getattr(getattr(thread, "_target", None), "__module__", None)
    return str(module).startswith("wandb.") or thread.name.startswith("wandb-")


def instrument(probe: Probe) -> None:
    def check(run: Any) -> None:
        for name, value in _numbers(dict(run.config)) if run else ():
            kind = kind_of(name.rpartition(".")[2])
            if kind and any((change.kind, change.old) == (kind, value) for change in probe.changes):
                probe.note(
                    f"The wandb run's config still has {name} = {value}, which was lowered. "
                    "Correct it with wandb.config.update(..., allow_val_change=True)."
                )

    def finish(original: Callable[..., Any], run: Any, *args: Any, **kwargs: Any) -> Any:
        check(run)
        return original(run, *args, **kwargs)

    def log(original: Callable[..., Any], run: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        """Log, but skip what a failed attempt has sent already, which cannot be taken back."""
        names = sorted(map(repr, data)) if isinstance(data, Mapping) and not run.disabled else []
        if names and journal.current and journal.current.sent(f"the wandb run {run.id}\n{names}"):
            return None
        return original(run, data, *args, **kwargs)

    probe.wrap(wandb.sdk.wandb_run.Run, "_log", log)
    probe.wrap(wandb.sdk.wandb_run.Run, "_finish", finish)
    probe.on_close(lambda: check(wandb.run or _borrowed.get("run")))


def adapt(adapters: Adapters) -> None:
    for name, reducer in (("wandb_run.Run", _reduce_run), ("wandb_config.Config", _reduce_config)):
        adapters.reducers[f"wandb.sdk.{name}"] = reducer
        adapters.patchers[f"wandb.sdk.{name}"] = FROZEN
    adapters.setting("wandb:run", _open_run, _put_run)
    adapters.flushers.append(_hand_over)


class FinishedRun(types.SimpleNamespace):
    """What can still be asked of a run that ended in another process."""

    def finish(self, *_: Any, **__: Any) -> None:
        pass


def _is_open() -> bool:
    return wandb.run is not None and not wandb.run.disabled


def _numbers(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}.")
        elif type(value) is int:
            yield f"{prefix}{key}", value


def _open_run() -> dict[str, Any] | None:
    """How another process gets the open run, or else what became of the kernel's."""
    if wandb.run is not None:
        if wandb.run._attach_id and wandb.run._attach_pid != os.getpid():  # a fork asks before its cell begins
            _borrow_in_place(wandb.run)
        return _recipe(wandb.run)
    if _borrowed and not _left_open:
        return {**_recipe(_borrowed["run"]), "exit_code": _borrowed.get("exit_code")}
    return _left_open.get("reopen")


def _recipe(run: Any) -> dict[str, Any]:
    options: dict[str, Any] = {name: getattr(run, name) or None for name in _FACTS}
    options |= {"mode": run.settings.mode, "dir": run.settings.root_dir, "config": run.config.as_dict()}
    options["config"].pop("_wandb", None)
    recipe: dict[str, Any] = {"options": options, "service": os.environ.get(_SERVICE)}
    if not run.disabled:
        recipe |= {"owner": _borrowed["owner"] if run is _borrowed.get("run") else os.getpid(), "step": run._local_step}
        recipe["suffix"] = getattr(run._settings, "x_sync_dir_suffix", None)  # of a folder whose name was taken
    return recipe


def _put_run(recipe: dict[str, Any] | None) -> None:
    if not recipe:
        return
    run, options = _reopen(recipe), recipe["options"]
    if recipe.get("owner"):  # the service has been told all this
        run.config._items.update(options["config"])
        run._local_step = recipe["step"]
        for name in ("name", "tags", "notes"):
            setattr(run._settings, f"run_{name}", options[name])
    if "exit_code" in recipe:
        run.finish(recipe["exit_code"])


def _hand_over() -> None:
    """Write out the run and stop its service, since the cell's process ends without the clean-up that would."""
    from colabguard.state import handles

    if not handles.hand_over:
        return
    run: Any = wandb.run
    if run is not None and run is not _borrowed.get("run"):
        _left_open.update(reopen={**_recipe(run), "owner": None}, run=run, config=run.config)
        with contextlib.suppress(*_REFUSALS):
            run._settings.silent = True
            run.finish()
    with contextlib.suppress(*_REFUSALS):
        if _borrowed:
            _borrowed["run"].step  # noqa: B018 (the service answers once it has all that was sent before)
        else:
            wandb.teardown()


def _reopen(recipe: dict[str, Any]) -> Any:
    import psutil

    options, owner = recipe["options"], recipe.get("owner")
    if wandb.run is not None and wandb.run.id == options["id"]:
        return wandb.run
    if os.environ.get(_SERVICE) == recipe["service"]:
        if owner and owner != os.getpid() and psutil.pid_exists(owner):
            return _borrow(recipe)
        if not _is_open():  # a checkpoint brought the address of a service that is gone
            os.environ.pop(_SERVICE, None)
    return wandb.init(**options, resume="allow" if options["mode"] == "online" else None)


def _borrow(recipe: dict[str, Any]) -> Any:
    run = wandb._attach(recipe["options"]["id"])
    run._settings.root_dir = recipe["options"]["dir"]
    if recipe.get("suffix"):
        run._settings.x_sync_dir_suffix = recipe["suffix"]
    run.config._items.update(recipe["options"]["config"])
    return _pass_for_owner(run, recipe["owner"])


def _borrow_in_place(run: Any) -> None:
    """Attach to the run and keep its parts. Attaching makes them anew, and variables may hold the old ones."""
    before = _borrowed["connection"] = dict(vars(run))  # whose finalizers must not run here
    wandb._attach(run=run)
    vars(run).update({name: before[name] for name in ("_config", "_settings", "_local_step", "_torch_history")})
    wandb.config = run.config
    _pass_for_owner(run, before["_init_pid"])


def _pass_for_owner(run: Any, owner: int) -> Any:
    # The kernel logs nothing meanwhile, so wandb's warning of steps from several processes does not apply.
    vars(run).update(_init_pid=os.getpid(), _is_attached=False, _finish=functools.partial(_give_back, run))
    _borrowed.update(run=run, owner=owner)
    return run


def _give_back(run: Any, exit_code: int | None = None, **_: Any) -> None:
    """Leave the run to the kernel, in place of finishing it, which would leave the next attempt no run."""
    if not run._is_finished:
        _borrowed["exit_code"] = exit_code
        run._is_finished = True
        run._wl.remove_active_run(run)
        if wandb.run is run:
            wandb.sdk.lib.module.unset_globals()


def _reduce_run(run: Any) -> Any:
    from colabguard.state import handles

    if run is wandb.run or run is _left_open.get("run"):
        return _reopen, (_open_run(),)
    if not (handles.hand_over or run.disabled or run._is_finished):
        raise Unmovable("an open wandb run other than wandb.run")
    facts = {}
    for name in (*_FACTS, "dir", "path"):
        with contextlib.suppress(*_REFUSALS):
            facts[name] = getattr(run, name)
    facts |= {"url": run._settings.run_url or None, "config": run._config}
    return FinishedRun, (), facts


def _reduce_config(config: Any) -> Any:
    if config is _left_open.get("config") or (wandb.run is not None and config is wandb.run.config):
        return _config_of, (_open_run(),)
    return _loose_config, (dict(config.as_dict()),)


def _config_of(recipe: dict[str, Any]) -> Any:
    return _reopen(recipe).config


def _loose_config(values: dict[str, Any]) -> Any:
    config = wandb.Config()
    config.update(values)
    return config
