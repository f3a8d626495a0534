import fcntl
import io
import os
import struct
import sys
import termios

import pytest
from dashboard.simulated import rescued
from made_up import alter

from colabguard import dashboard
from colabguard.dashboard.text import Lines, StatusLine
from colabguard.records.run import Activity, Status


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def screen(written):
    """What a terminal shows of text whose only editing is erasing the current line."""
    lines = [line.rpartition("\r\x1b[K")[2] for line in written.split("\n")]
    return [line.replace("\x1b[2m", "").replace("\x1b[0m", "") for line in lines]


@pytest.fixture
def terminal():
    reader, writer = os.openpty()
    with open(reader, "rb", buffering=0) as output, open(writer, "w") as stream:
        yield output, stream


def test_the_status_line_stays_below_the_output_and_never_cuts_into_it():
    run, clock, stream = rescued(status=Status.RUNNING), Clock(), io.StringIO()
    view = StatusLine(run, stream, clock=clock)
    seen = []
    for text in ["one\n", "tw", "o\n"]:
        view.before_output(text)
        stream.write(text)
        for _ in range(2):
            clock.now += 1
            view.refresh()
        seen.append([line[:8] for line in screen(stream.getvalue())])
    assert seen == [["one", "training"], ["one", "tw"], ["one", "two", "training"]]
    view.announce("Retrying.")
    view.close()
    assert screen(stream.getvalue()) == ["one", "two", "[guard] Retrying.", *str(run).splitlines(), ""]


def test_the_status_line_makes_way_for_typing():
    run, clock, stream = rescued(status=Status.RUNNING), Clock(), io.StringIO()
    view = StatusLine(run, stream, clock=clock)
    for activity, shown in [(Activity.SILENT, "silent but"), (Activity.WAITING_FOR_INPUT, "")]:
        alter(run.attempts[-1], activity=activity)
        clock.now += 1
        view.refresh()
        assert screen(stream.getvalue())[0][:10] == shown


def test_the_status_line_fits_the_terminal(terminal):
    output, stream = terminal
    fcntl.ioctl(stream, termios.TIOCSWINSZ, struct.pack("4H", 24, 40, 0, 0))
    clock = Clock()
    view = StatusLine(rescued(status=Status.RUNNING), stream, clock=clock)
    clock.now = 1
    view.refresh()
    assert len(screen(output.read(1000).decode())[0]) == 39


def test_a_log_gets_few_plain_lines():
    clock, stream = Clock(), io.StringIO()
    view = Lines(rescued(status=Status.RUNNING), stream, clock=clock)
    for clock.now in range(12 * 3600):
        view.refresh()
    lines = stream.getvalue().split("\n")[:-1]
    assert 70 < len(lines) < 80
    assert lines[0] == (
        "[guard] training 1 min 0 s | attempt 2/6 | epoch 4/10, step 30/120 | RAM 6.0 GB/10.0 GB | 1 h 0 min left"
        " | loss 0.2907 | batch 96, 2 workers | 12.0 steps/s"
    )


def test_a_notice_begins_its_own_line_and_survives_ascii_and_a_closed_stream():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    view = Lines(rescued(), stream)
    view.before_output("50%")
    view.announce("café")
    assert stream.buffer.getvalue() == b"\n[guard] caf?\n"
    stream.close()
    view.close()


@pytest.mark.parametrize(
    ("term", "plain", "kind"), [("xterm", False, StatusLine), ("xterm", True, Lines), ("dumb", False, Lines)]
)
def test_the_choice_of_view_in_a_terminal(terminal, monkeypatch, term, plain, kind):
    monkeypatch.setenv("TERM", term)
    monkeypatch.setattr(sys, "stderr", terminal[1])
    assert type(dashboard.view(rescued(), None, plain)) is kind


def test_the_command_line_leaves_stdout_to_the_command(capfd):
    run = rescued()
    dashboard.view(run, None, False).close()
    assert capfd.readouterr() == ("", f"{run}\n")
