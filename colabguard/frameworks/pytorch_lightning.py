"""Lightning under its other package name, which has classes of its own."""

from __future__ import annotations

import functools

from colabguard.frameworks import lightning

instrument = functools.partial(lightning.instrument, package="pytorch_lightning")
adapt = functools.partial(lightning.adapt, package="pytorch_lightning")
fit_object = functools.partial(lightning.fit_object, package="pytorch_lightning")
