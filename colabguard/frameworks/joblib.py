"""joblib, and so scikit-learn's n_jobs: fewer workers get the same jobs, with as many threads each."""

from __future__ import annotations

import io
import pickle
import sys
import time
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import joblib
from joblib import _parallel_backends as backends

from colabguard.frameworks import _draws, _pools
from colabguard.probe import Probe
from colabguard.probe.trampoline import passes_on
from colabguard.records.remedies import FewerJobs


def instrument(probe: Probe) -> None:
    def executor(original: Callable[..., Any], n_jobs: int, *args: Any, **kwargs: Any) -> Any:
        pool = _pools.opened("n_jobs", n_jobs, least=0)
        workers = original(max(_pools.allowed(pool, probe), 1), *args, **kwargs)
        _pools.enrol(workers._call_queue, pool, probe, list(workers._processes))  # they serve one call after another
        return workers

    probe.wrap(backends, "get_memmapping_executor", executor)
    if any(not remedy.most for remedy in probe.plan.of(FewerJobs)):
        _spare_the_workers(probe)


def _spare_the_workers(probe: Probe) -> None:
    """Each worker imports the libraries again, which may be more than there is room for."""
    written: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def has_none(parallel: Any) -> bool:
        backend = parallel._backend
        if isinstance(backend, backends.LokyBackend):
            size = backend.effective_n_jobs(parallel.n_jobs)
            if size > 1 and not _pools.allowed(_pools.opened("n_jobs", size, least=0), probe):
                written[parallel] = backend
                parallel._backend = backends.SequentialBackend(nesting_level=backend.nesting_level)
        return parallel in written

    def enter(original: Callable[[Any], Any], parallel: Any) -> Any:
        has_none(parallel)
        return original(parallel)

    def call(original: Callable[[Any, Any], Any], parallel: Any, iterable: Any) -> Any:
        if not has_none(parallel):
            return original(parallel, iterable)
        options = parallel._backend_kwargs
        shared = options["max_nbytes"] if options["mmap_mode"] == "r" else None
        return original(parallel, ((timed, (job, shared), {}) for job in iterable))

    def timed(job: Any, shared: int | None) -> Any:
        began = time.monotonic()
        result = _run_apart(job, shared)
        pool = _pools.opened("n_jobs", 0)
        probe.spent(FewerJobs.timer(pool.name, pool.place), time.monotonic() - began)
        return result

    def put_back() -> None:
        for parallel, backend in written.items():
            parallel._backend = backend

    probe.wrap(joblib.Parallel, "__enter__", enter)
    probe.wrap(joblib.Parallel, "__call__", call)
    probe.on_close(put_back)


@passes_on
def _run_apart(job: Any, shared: int | None) -> Any:
    """As a worker would: on copies, with arrays of over `shared` bytes read-only, and with its own random numbers."""
    import cloudpickle

    arrays = getattr(sys.modules.get("numpy"), "ndarray", None)
    kept: list[Any] = []

    class Copying(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            if type(obj) is arrays and shared is not None and obj.nbytes > shared and not obj.dtype.hasobject:
                obj = obj.view()
                obj.flags.writeable = False
            elif not (isinstance(obj, type | ModuleType) or (arrays and isinstance(obj, sys.modules["numpy"].memmap))):
                return None
            kept.append(obj)
            return len(kept) - 1

    class Loading(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return kept[number]

    with io.BytesIO() as file:
        Copying(file).dump(job)
        file.seek(0)
        function, args, kwargs = Loading(file).load()
    with _draws.apart():
        return function(*args, **kwargs)
