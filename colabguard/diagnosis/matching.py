"""Finds the lines of a log or message that count, and the rule that fits them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from colabguard.diagnosis import rules, sizes, text, tracebacks
from colabguard.diagnosis.rules import Rule
from colabguard.records import Cause, Diagnosis, Error

COMPLAINT = re.compile(
    r"error|fatal|fail|cannot|can't|couldn't|could not|unable|invalid|not found|must |denied|unknown", re.IGNORECASE
)


def last_stretch(lines: Sequence[str], failed: bool) -> Sequence[str]:
    """What was printed since the program last showed that it was well. Anything before that, it survived."""
    steps = 0.0
    for index in range(len(lines) - 1, -1, -1):
        line = lines[index]
        if tracebacks.is_progress(line) and not COMPLAINT.search(line):
            # A bar is drawn once more as the process exits, so it takes more of them to show life.
            steps += 0.5 if "%|" in line and "100%" not in line else 1
        if steps >= 2:
            return _after_recovery(lines[index + 1 :], failed)
    return _after_recovery(lines, failed)


def _after_recovery(lines: Sequence[str], failed: bool) -> Sequence[str]:
    reports = tracebacks.without_source(lines)
    for index in range(len(lines) - 1, -1, -1):
        line = reports[index].lower()
        if tracebacks.parse([reports[index]]):
            # A program that says something ordinary and then has a complaint of its own got past the exception.
            after = [later for later in lines[index + 1 :] if later]
            went_on = len(after) > 1 and after[0][:1].isalpha() and not COMPLAINT.search(after[0])
            return after if went_on and after[-1].lower().startswith(("error:", "fatal:")) else lines
        # "Skipping the upload" as the last words of a failed run is no recovery.
        if any(phrase in line for phrase in rules.RECOVERED) and (not failed or index < len(lines) - 1):
            return lines[index + 1 :]
    return lines


def telling_lines(lines: Sequence[str]) -> list[str]:
    """The lines that may say what went wrong."""
    recent = [line for line in tracebacks.without_source(lines) if line.strip()][-300:]
    return [line for line in recent if not _says(line, rules.HARMLESS)]


def first_match(candidates: Iterable[Rule], lines: Sequence[str]) -> Diagnosis | None:
    everything = "\n".join(lines).lower()
    for rule in candidates:
        phrases = [phrase for phrase in rule.phrases if text.contains(everything, phrase.lstrip("^"))]
        for index in range(len(lines) - 1 if phrases else -1, -1, -1):
            if _says(lines[index], phrases):
                return from_rule(rule, lines[index], details="\n".join(lines[index : index + 5]))
    return None


def from_rule(rule: Rule, *evidence: str, details: str = "") -> Diagnosis:
    read = sizes.read(details) if rule.cause.is_memory else sizes.Sizes()
    in_worker = rule.in_worker or (rule.cause == Cause.SHM_FULL and "worker" in details)
    shown = tuple(map(text.shorten, evidence))
    return Diagnosis(rule.cause, rule.summary, rule.advice, shown, None, (), *read, in_worker=in_worker)


def by_rule(error: Error) -> Diagnosis | None:
    types = set(error.types)
    if types & {*rules.MISTAKES, "CalledProcessError"}:  # the latter quotes its command, which may say anything
        return None
    said = tracebacks.without_source(text.split(f"{error.types[0]}: {error.message}"))
    # What follows "if you" is a hint about some other failure.
    said = [re.split("[Ii]f you ", said[0])[0]] + [
        line for line in said[1:] if line and not _says(line, rules.HARMLESS)
    ]
    never_memory = types & {"ImportError", "AssertionError"}
    candidates = [rule for rule in rules.RULES if not (rule.cause.is_memory and never_memory)]
    if found := first_match(candidates, said):
        return found
    rule = next((rule for rule in rules.RULES if types & set(rule.types)), None)
    return from_rule(rule, headline(error), details=error.message) if rule else None


def decisive(reports: Sequence[str]) -> tuple[str, ...]:
    """The last complaint, then the last lines."""
    complaints = [line for line in reports[-20:] if COMPLAINT.search(line)]
    return tuple(dict.fromkeys(map(text.shorten, [*complaints[-1:], *reports[-3:]])))


def detail(error: Error) -> list[str]:
    """TensorFlow's messages open with a heading and a stack. The reason comes after those."""
    first, *rest = tracebacks.without_source(text.split(error.message))
    reasons = [text.shorten(line) for line in rest if line.strip() and not line.endswith(":")]
    return reasons[:1] if first.endswith(":") else []


def headline(error: Error) -> str:
    first = next((line for line in text.split(error.message[:2000]) if line.strip()), "")
    return text.shorten(f"{error.types[0]}: {first.strip()}" if first else error.types[0])


def _says(line: str, phrases: Iterable[str]) -> bool:
    line = line.strip().lower()
    return any(text.contains(line, phrase) for phrase in phrases)
