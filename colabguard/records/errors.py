"""The exceptions that the guard itself raises."""

from __future__ import annotations

from colabguard.records import Error


class GuardError(RuntimeError):
    """A guarded cell ended with no exception of its own: it was killed, crashed, stalled or ran out of time."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback through our code.
        return [f"\x1b[0;31m{type(self).__name__}\x1b[0m: {self}"]


class NoRetry(Exception):
    """A retry cannot find variables and files as they were at any point. The message completes "because"."""


class CommandFailed(GuardError):
    """A shell command of the cell died, or the cell's last command failed."""

    def __init__(self, command: str, returncode: int, output: str = "", shortage: tuple[Error, ...] = ()) -> None:
        super().__init__(command, returncode, output)
        self.command, self.returncode, self.output, self.shortage = command, returncode, output, shortage

    def __str__(self) -> str:
        return f"{self.command.strip().splitlines()[0][:200]!r} ended with status {self.returncode}"


def show_as(error: BaseException, lines: list[str]) -> BaseException:
    """Have IPython show these lines as the exception's traceback."""
    vars(error)["_render_traceback_"] = lines.copy
    return error


def interrupted() -> BaseException:
    """For an interrupt that has no line of the user's to show."""
    return show_as(KeyboardInterrupt(), ["KeyboardInterrupt"])
