import pytest
from made_up import alter

from colabguard.records.machine import Gpu, Runtime
from colabguard.records.run import Attempt
from colabguard.records.units import GB, GiB
from colabguard.run import Run


@pytest.fixture
def make_run():
    """A run of one attempt on a machine like Colab's smallest."""

    def make(samples=(), gpu=False, ram_limit=10 * GB, **attempt):
        gpus = (Gpu("Tesla T4", 15 * GiB),) if gpu else ()
        runtime = Runtime("colab", "Colab", 2, 12 * GB, 11 * GB, 6 * GB, 6 * GB, 50 * GB, gpus)
        run = Run(runtime, ram_limit, 6, attempts=[Attempt(1, **attempt)])
        for sample in samples:
            alter(run.attempts[0], curve=run.attempts[0].curve.plus(sample))
        return run

    return make
