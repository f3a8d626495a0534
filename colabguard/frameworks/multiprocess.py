"""A fork of multiprocessing that pickles with dill. Hugging Face datasets runs `num_proc` on it."""

from __future__ import annotations

import functools

from colabguard.frameworks import multiprocessing

instrument = functools.partial(multiprocessing.instrument, package="multiprocess")
