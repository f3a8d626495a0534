"""Decides the cause from exceptions, the exit status and the log, in that order."""

from __future__ import annotations

import dataclasses
import re
import signal
from collections.abc import Iterable, Sequence

from colabguard.diagnosis import rules, sizes, stacks, text, tracebacks
from colabguard.diagnosis.progress import ProgressReader
from colabguard.diagnosis.rules import Rule
from colabguard.records import Cause, Diagnosis, Error, Frame, Stack

NO_FAILURE = Diagnosis(Cause.UNKNOWN, "shows no failure")

_CRASHES = {4: "SIGILL", 5: "SIGTRAP", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 11: "SIGSEGV"}  # Linux's numbers
_KILLED = re.compile(r"(?:^|[\])%] ?|\d {1,12})Killed(?:$| {2})|\^C$")
_CHILD_STATUS = re.compile(
    r"(?:exit status|exitcode {0,4}:|exit code) (-?\d{1,3})|(?:Signals\.|with signal )(SIG[A-Z]{3,4})"
)
_COMPLAINT = re.compile(
    r"error|fatal|fail|cannot|can't|couldn't|could not|unable|invalid|not found|must |denied|unknown", re.IGNORECASE
)
_RAISE = re.compile(r"\b(?:raise|reraise|raise_from)\b")


def diagnose(log: str | bytes, exit_code: int | None = None) -> Diagnosis:
    """Say why the program that wrote this log ended. Give its exit code if you know it."""
    if not isinstance(log, (str, bytes, bytearray)):
        raise TypeError(f"The log must be str or bytes, not {type(log).__name__}. For a file, pass its contents.")
    if exit_code is not None and not isinstance(exit_code, int):
        raise TypeError(f"The exit code must be an integer or None, not {exit_code!r}.")
    if exit_code == 0:
        return NO_FAILURE
    lines = text.lines(log)
    found = from_log(lines, exit_code)
    if found is NO_FAILURE:
        return found
    reader = ProgressReader()
    reader.feed("\n".join(filter(tracebacks.is_progress, lines[-300:])), 0.0)
    return with_divergence(found, reader.nan_since)


def from_log(lines: Sequence[str], exit_code: int | None) -> Diagnosis:
    lines = _last_stretch(lines)
    number = signal_of(exit_code)
    ending = [line for line in lines if line][-3:]
    killed = next((line for line in reversed(ending) if _KILLED.search(line)), None)
    chains = [chain for chain in tracebacks.parse(lines) if not chain.survived]
    interrupted = chains and "KeyboardInterrupt" in chains[-1].errors[0].types
    if number == 9 or (killed and exit_code is None and not interrupted):
        return _sigkill(ending, killed)
    if chains and not number and not (exit_code is None and _first_match([rules.CRASH], ending)):
        return from_errors(chains[-1].errors, lines[: chains[-1].line])
    if number in (1, 2, 15):
        return _sent_signal(number)
    reports = _reports(lines)
    # Before a crash, only a lack of memory, disk or driver is a better explanation than the crash itself.
    candidates = (*rules.RULES, rules.CRASH) if number in _CRASHES else (*rules.RULES, *rules.LAST_RESORTS)
    crashed = number in _CRASHES or _first_match([rules.CRASH], reports[-3:])
    found = _first_match(candidates, reports)
    if number in _CRASHES and (not found or found.cause == Cause.NATIVE_CRASH):
        found = found or _from_rule(rules.CRASH, *_decisive(reports))
        found = dataclasses.replace(found, summary=f"{found.summary} ({_CRASHES[number]})")
    if found:
        frames = stacks.crash_frames(lines) if crashed else ()
        shown = stacks.useful([Stack(0, "script", frames)])
        return dataclasses.replace(located(found, frames), stacks=shown)
    if exit_code is None and not any(map(_COMPLAINT.search, reports[-3:])):
        return NO_FAILURE
    return _unknown(exit_code, _decisive(reports) or tuple(map(text.shorten, ending)))


def from_errors(errors: Sequence[Error], lines: Sequence[str]) -> Diagnosis:
    """The outermost exception decides, unless it only passes on another failure."""
    error = errors[0]
    if inner := tracebacks.from_worker(error):
        found = from_errors(inner, lines)
        return dataclasses.replace(found, in_worker=found.in_worker or "DataLoader worker" in error.message[:200])
    if "DataLoader worker" in error.message and "exited unexpectedly" in error.message:
        return located(_lost_worker(errors, lines), error.frames)
    found = _by_rule(error)
    if not found and set(error.types) & set(rules.MESSENGERS):
        return _of_child(error, lines)
    if len(errors) > 1 and not (found and found.cause.is_memory) and _wraps(error, errors[1]):
        behind = from_errors(errors[1:], lines)
        if behind.cause.is_memory or (not found and behind.cause in (Cause.ENVIRONMENT, Cause.DISK_FULL)):
            return behind if behind.where else located(behind, error.frames)
    if not found:
        advice = ("Fix the code, data or setting that the message names. A smaller batch will not help.",)
        found = Diagnosis(Cause.USER_ERROR, f"raised {error.types[0]}", advice, (_headline(error),))
    return located(found, error.frames)


def with_divergence(found: Diagnosis, nan_since: int | None) -> Diagnosis:
    """A NaN loss explains a later failure that has no better explanation, such as a typo or a full GPU."""
    typo = found.summary.removeprefix("raised ") in rules.UNRELATED_TO_NAN
    vague = found.cause == Cause.UNKNOWN or (
        found.cause == Cause.USER_ERROR and found.summary.startswith(("raised", "failed"))
    )
    if nan_since is None or typo or not vague:
        return found
    summary = f"failed after its loss had been NaN since step {nan_since}" if nan_since else rules.DIVERGED.summary
    return dataclasses.replace(found, cause=Cause.DIVERGED, summary=summary, advice=rules.DIVERGED.advice)


def located(found: Diagnosis, frames: Sequence[Frame]) -> Diagnosis:
    return dataclasses.replace(found, where=stacks.users_line(frames), phase=stacks.phase(frames))


def signal_of(exit_code: int | None) -> int | None:
    """Python reports a signal as its negative, a shell as 128 more."""
    if exit_code is None or not (-64 <= exit_code < 0 or 128 < exit_code < 160):
        return None
    return -exit_code if exit_code < 0 else exit_code - 128


def _last_stretch(lines: Sequence[str]) -> Sequence[str]:
    """What was printed since the program last showed that it was well. Anything before that, it survived."""
    steps = 0.0
    for index in range(len(lines) - 1, -1, -1):
        line = lines[index]
        if line.startswith(" " * 4) and not line.lstrip()[:1].isdigit():
            continue
        if tracebacks.is_progress(line) and not _COMPLAINT.search(line):
            # A bar is drawn once more as the process exits, so it takes more of them to show life.
            steps += 0.5 if "%|" in line and "100%" not in line else 1
        if steps >= 2:
            return _after_recovery(lines[index + 1 :])
    return _after_recovery(lines)


def _after_recovery(lines: Sequence[str]) -> Sequence[str]:
    reports = tracebacks.without_source(lines)
    for index in range(len(lines) - 1, -1, -1):
        line = reports[index].lower()
        if tracebacks.parse([reports[index]]):
            break
        if any(phrase in line for phrase in rules.RECOVERED):
            return lines[index + 1 :]
    return lines


def _reports(lines: Sequence[str]) -> list[str]:
    """The lines that may say what went wrong."""
    recent = [line for line in tracebacks.without_source(lines) if line.strip()][-300:]
    return [line for line in recent if not _says(line, rules.HARMLESS)]


def _says(line: str, phrases: Iterable[str]) -> bool:
    line = line.strip().lower()
    return any(text.contains(line, phrase) for phrase in phrases)


def _first_match(candidates: Iterable[Rule], lines: Sequence[str]) -> Diagnosis | None:
    everything = "\n".join(lines).lower()
    for rule in candidates:
        phrases = [phrase for phrase in rule.phrases if text.contains(everything, phrase.lstrip("^"))]
        for index in range(len(lines) - 1 if phrases else -1, -1, -1):
            if _says(lines[index], phrases):
                return _from_rule(rule, lines[index], details="\n".join(lines[index : index + 5]))
    return None


def _from_rule(rule: Rule, *evidence: str, details: str = "") -> Diagnosis:
    read = sizes.read(details) if rule.cause.is_memory else sizes.Sizes()
    in_worker = rule.in_worker or (rule.cause == Cause.SHM_FULL and "worker" in details)
    shown = tuple(map(text.shorten, evidence))
    return Diagnosis(rule.cause, rule.summary, rule.advice, shown, None, (), *read, in_worker=in_worker)


def _by_rule(error: Error) -> Diagnosis | None:
    types = set(error.types)
    if types & set(rules.MISTAKES):
        return None
    said = tracebacks.without_source(text.split(f"{error.types[0]}: {error.message}"))
    said = said[:1] + [line for line in said[1:] if line and not _says(line, rules.HARMLESS)]
    if "CalledProcessError" in types:
        return None  # its message quotes the command, which may say anything
    candidates = [rule for rule in rules.RULES if not (rule.cause.is_memory and "ImportError" in types)]
    if found := _first_match(candidates, said):
        return found
    rule = next((rule for rule in rules.RULES if types & set(rule.types)), None)
    return _from_rule(rule, _headline(error), details=error.message) if rule else None


def _wraps(outer: Error, inner: Error) -> bool:
    """Whether `outer` was raised on purpose for `inner`, and is not a new accident in the block that handles it."""
    if not outer.frames or not outer.frames[-1].text:
        return not set(outer.types) & {*rules.MISTAKES, "OSError"}
    last = outer.frames[-1]
    in_handler = not inner.frames or (last.file, last.function) == (inner.frames[0].file, inner.frames[0].function)
    quotes = len(inner.message) > 10 and inner.message[:100] in outer.message
    return quotes or (bool(_RAISE.search(last.text)) and (in_handler or "from" in last.text))


def _lost_worker(errors: Sequence[Error], lines: Sequence[str]) -> Diagnosis:
    said = [*_reports(lines)[-50:], *(_headline(error) for error in errors)]
    candidates = [rules.SHM_FULL, rules.WORKER_KILLED, rules.HOST_OOM, rules.WORKER_CRASHED]
    found = _first_match(candidates, said) or _from_rule(rules.WORKER_LOST, _headline(errors[0]))
    return dataclasses.replace(found, in_worker=True)


def _of_child(error: Error, lines: Sequence[str]) -> Diagnosis:
    """A launcher's exception gives the status; the reason is in what the child printed before it."""
    statuses = _CHILD_STATUS.findall(error.message)
    code, name = statuses[-1] if statuses else ("1", "")
    status = int(code) if code else -getattr(signal, name, 0)
    headers = [index for index, line in enumerate(lines) if "Traceback (most recent call last)" in line]
    unfinished = headers and not tracebacks.parse(lines[headers[-1] :])
    before = list(lines[: headers[-1]] if unfinished else lines)
    if "SystemExit" in error.types and not error.message.lstrip("-").isdigit():
        before.append(error.message)
    found = from_log(before, status)
    found = dataclasses.replace(found, evidence=tuple(dict.fromkeys((*found.evidence, _headline(error)))))
    return found if found.where else located(found, error.frames)


def _sigkill(ending: Sequence[str], killed: str | None) -> Diagnosis:
    if found := _first_match([rules.HOST_OOM], _reports(ending)):
        return found
    if killed:
        return _from_rule(rules.PROBABLY_HOST_OOM, killed)
    return _from_rule(rules.KILLED)


def _sent_signal(number: int) -> Diagnosis:
    if number == 2:
        return Diagnosis(Cause.INTERRUPTED, "was interrupted")
    return Diagnosis(Cause.KILLED, f"was ended from outside ({signal.Signals(number).name})", rules.KILLED.advice)


def _unknown(exit_code: int | None, evidence: tuple[str, ...]) -> Diagnosis:
    if exit_code == 124:  # timeout(1)
        return Diagnosis(Cause.TIMED_OUT, "was ended by the timeout command", ("Allow it more time.",), evidence)
    summary = "failed" if exit_code is None else f"failed with exit status {exit_code}"
    advice = ("Nothing shows a lack of memory. The program's own last words are the best lead.",)
    return Diagnosis(Cause.UNKNOWN, summary, advice, evidence)


def _decisive(reports: Sequence[str]) -> tuple[str, ...]:
    """The last complaint, then the last lines."""
    complaints = [line for line in reports[-20:] if _COMPLAINT.search(line)]
    return tuple(dict.fromkeys(map(text.shorten, [*complaints[-1:], *reports[-3:]])))


def _headline(error: Error) -> str:
    first = next((line for line in text.split(error.message[:2000]) if line.strip()), "")
    return text.shorten(f"{error.types[0]}: {first.strip()}" if first else error.types[0])
