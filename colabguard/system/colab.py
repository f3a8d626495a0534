"""What is special about Colab's own modules."""

from __future__ import annotations

import os
import sys
from pathlib import Path

EXTENSION = "google.colab"  # it brings magics, import hooks and formatters
COMMANDS = "google.colab._system_commands"  # %shell and %%shell end in its _run_command()
SECRETS = "google.colab.userdata"
_MOUNT_POINTS = (Path("/content/drive"), Path("/content/gdrive"))
_TOP_FOLDERS = ("MyDrive", "My Drive", "Shareddrives", "Shared drives")

# These reach the browser through the kernel's sockets, so a child must ask the kernel to call them.
KERNEL_CALLS: dict[str, tuple[str, ...]] = {
    "google.colab._message": ("blocking_request", "send_request", "read_reply_from_input", "_read_stdin_message"),
    "google.colab.auth": ("authenticate_user", "authenticate_service_account"),
    "google.colab.drive": ("mount", "flush_and_unmount"),
    "google.colab.files": ("upload", "upload_file", "download", "view"),
    "google.colab.output": ("eval_js", "clear"),
    "google.colab.output._js": ("eval_js",),  # where it is defined, and where Colab's own widgets look it up
    "google.colab.output._tags": ("clear",),
    "google.colab.output._widgets": ("_install_custom_widget_manager",),
    "google.colab.runtime": ("unassign",),
    "google.colab.userdata": ("get",),
}


def is_loaded() -> bool:
    return EXTENSION in sys.modules


def unmounted_drive(folder: str) -> Path | None:
    """Where the Drive that a path leads into should be mounted, if it is not. The path would be on the local disk."""
    path = Path(os.path.realpath(folder))
    for each in (path, *path.parents):
        if each in _MOUNT_POINTS and not os.path.ismount(each):
            return each
        is_mount_point = "drive" in each.parent.name.lower() or not os.path.exists(each.parent)
        if each.name in _TOP_FOLDERS and is_mount_point and not os.path.exists(each):
            return each.parent
    return None
