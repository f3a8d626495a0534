"""For tests that keep TensorFlow in a kernel: attempts with a given plan and no supervisor, which cost no spawn."""

from pathlib import Path

from unsupervised import Unsupervised

from colabguard import probe as probes
from colabguard.records import events
from colabguard.records.facts import TrainerAccumulates
from colabguard.records.plan import Plan
from colabguard.records.remedies import Ceiling

IMPORT = (
    f"import contextlib, sys; sys.path += {list(map(str, Path(__file__).parents[:2]))}; from keras_attempt import *"
)
A_TRAINER = (TrainerAccumulates(),)  # the facts after a first attempt


def batch(old, new, phase="train"):
    return Ceiling("batch", (phase,), old, new)


def ceiling(kind, old, new):
    return Ceiling(kind, ("train", "eval", "either"), old, new)


class Heard(Unsupervised):
    @property
    def resumed(self):
        return tuple(event.text for event in self.events(events.Resumed))

    @property
    def changes(self):
        return [(each.name, each.old, each.new) for each in self.changed]

    @property
    def readings(self):
        return {gauge.name: self.gauges[gauge] for gauge in probes.Gauge}


def attempt(*ceilings, **plan):
    return Heard.of(Plan(ceilings, **plan))
