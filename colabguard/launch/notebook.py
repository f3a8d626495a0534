"""What the launchers of a cell share."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from colabguard.child.cell import Cell
from colabguard.dashboard import View
from colabguard.files.undo import Undo
from colabguard.launch.card import Card
from colabguard.state.inputs import Home, Inputs
from colabguard.storage.scratch import Scratch


@dataclass(frozen=True)
class Notebook:
    cell: Cell
    home: Home
    sent: Inputs  # what the cell can read
    view: View
    scratch: Scratch
    checkpoints: Path
    card: Card
    files: Undo


class NeedsKernel(Exception):
    """Another process cannot run the cell. The arguments are the reason, or an input's name and what it holds."""
