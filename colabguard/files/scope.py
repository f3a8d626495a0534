"""Which changes are the attempt's own work, and which are caches, downloads and the machine's housekeeping."""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections.abc import Iterable
from types import FrameType

from colabguard.system import places

_SYSTEM = ("/proc", "/sys", "/dev/stdout", "/dev/stderr", "/run/user", "/usr/local/lib", "/var/log", "/var/colab")
_CACHE_VARIABLE = re.compile(
    r"\w*_CACHE(?:_DIR|_HOME)?|(?:HF|TORCH|KERAS|COLABGUARD)_HOME|IPYTHONDIR|MPLCONFIGDIR|TFDS_DATA_DIR"
)
# They check what they find and make up what is missing, so what they wrote does a retry no harm and saves it time.
_SELF_RELIANT = (
    *("huggingface_hub.file_download", "huggingface_hub._snapshot_download", "datasets.builder", "datasets.download"),
    *("datasets.load", "torch.hub", "torchvision.datasets", "tensorflow_datasets", "kagglehub", "filelock", "wandb"),
    *("torch._inductor", "torch._dynamo", "torch.utils.cpp_extension", "triton", "numba", "joblib", "multiprocessing"),
    *("importlib", "colabguard.storage"),
)
_POOLS = ("multiprocessing.pool", "multiprocessing.process", "joblib.parallel", "joblib._", "joblib.externals")
_WRITING_FOR_THE_USER = (*_POOLS, "joblib.numpy_pickle", "joblib.compressor")

_WRAPPING = ("colabguard.files", "colabguard.probe", "colabguard.knobs.opening", "colabguard.child.scripts")


class Scope:
    def __init__(self, ours: Iterable[str], in_kernel: bool) -> None:
        self._in_kernel = in_kernel
        caches = (value for name, value in os.environ.items() if _CACHE_VARIABLE.fullmatch(name))
        installed = {os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)}
        named = (each for each in (*_SYSTEM, *caches, *installed) if "/" in each)  # others are switches
        folders = {os.path.realpath(each) + "/" for each in named}
        folders.add(os.path.realpath(os.path.expanduser("~")).rstrip("/") + "/.")
        here = os.path.realpath(".") + "/"  # the user's work may lie in any of them
        self._outside = tuple(each for each in folders if not here.startswith(each))
        for each in ours:
            self.leave_out(each)

    def leave_out(self, folder: str) -> None:
        self._outside += (os.path.realpath(folder) + "/",)

    def covers(self, path: str) -> bool:
        return not (path + "/").startswith(self._outside) and "/__pycache__" not in path

    def is_housekeeping(self) -> bool:
        """True if the code that is running writes for a library's own needs."""
        frame: FrameType | None = sys._getframe(2)
        while frame:
            module = str(frame.f_globals.get("__name__"))
            if not module.startswith(_WRAPPING) and places.is_users(frame.f_code.co_filename):  # f_code is audited
                # A module that was imported in the kernel is not imported again, so what it made must stay.
                return self._in_kernel and _is_importing(frame)
            if module.startswith(_SELF_RELIANT) and not module.startswith(_WRITING_FOR_THE_USER):
                return True
            frame = frame.f_back
        return False


def is_users_call(*between: str) -> bool:
    """True if nothing but these packages and our wrappers stands between the user's code and here."""
    frame, passed = sys._getframe(1), (*_WRAPPING, *(f"{each}." for each in between))
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(passed):
        frame = frame.f_back
    return places.is_users(frame.f_code.co_filename)


def statement() -> str:
    """The user's line that is running, as the report names it."""
    if not (frame := places.users_frame()):
        return ""
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f"{places.describe(file, line)}: {places.as_typed(linecache.getline(file, line).strip())}".replace("\0", "")


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not places.is_cell(filename := frame.f_code.co_filename):
        if filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False
