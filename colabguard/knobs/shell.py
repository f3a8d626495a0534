"""Split shell text into simple commands, keeping where each word stands. It accepts any text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

_GAP = re.compile(r"(?:[ \t\r]|\\\r?\n)+|#[^\n]*")
_REDIRECTION = re.compile(r"\d*(<<<|<<-?|&>>?|[<>]&|>[>|]?|<>?)(?!\()")
_OPERATOR = re.compile(r"&&|\|[|&]?|[\n;&()<>]")
_ATOM = re.compile(r"""'[^']*'?|\$'(?:[^'\\]|\\.)*'?|\\\r\n|\\.?|`[^`]*`?|.""", re.DOTALL)
_PIECE = re.compile(r"""\\\r?\n|\\(.)|\$\{(\w+)\}|\$(\w+)|(.)""", re.DOTALL)
_OPENERS = {"$(": ")", "${": "}", "=(": ")"}


@dataclass(frozen=True)
class Word:
    start: int
    end: int
    raw: str

    def value(self, variables: Mapping[str, str]) -> str | None:
        """What the program receives, or None where only the shell can tell."""
        result, quote, position = "", "", 0
        while match := _PIECE.match(self.raw, position):
            escaped, name, char = match[1], match[2] or match[3], match[4]
            position = match.end()
            if quote == "'" and char != "'":
                result, position = result + match[0][0], match.start() + 1
            elif escaped:
                result += match[0] if quote and escaped not in '$`"\\' else escaped
            elif name:
                if name not in variables or (not quote and len(variables[name].split()) != 1):
                    return None
                result += variables[name]
            elif char in ("'", '"') and quote in ("", char):
                quote = "" if quote else char
            elif char in ("$", "`") or (not quote and char in ("*", "?", "{", "(")):
                return None
            else:
                result += char or ""
        if self.raw.startswith("~/") and "HOME" in variables:
            result = variables["HOME"] + result[1:]
        return None if quote else result


def commands(text: str, redirections: list[tuple[str, Word]] | None = None) -> Iterator[list[Word] | str]:
    """Each command's words, without here-documents, and the "(" and ")" of subshells.

    Redirections go into the list, if one is given, as they are met: each operator with its target.
    """
    words: list[Word] = []
    documents: list[str] = []
    redirection, position = "", 0
    while position < len(text):
        if match := _GAP.match(text, position):
            position = match.end()
        elif match := _REDIRECTION.match(text, position):
            redirection, position = match[1], match.end()
        elif match := _OPERATOR.match(text, position):
            if words:
                yield words
            if match[0] in "()":
                yield match[0]
            words, redirection, position = [], "", match.end()
            while match[0] == "\n" and documents:
                last = re.compile(rf"^\t*{re.escape(documents.pop(0))}\r?$", re.MULTILINE).search(text, position)
                position = last.end() if last else len(text)
        else:
            end = _word_end(text, position)
            if redirection in ("<<", "<<-"):
                documents.append(re.sub(r"""["'\\]""", "", text[position:end]))
            elif not redirection:
                words.append(Word(position, end, text[position:end]))
            elif redirections is not None:
                redirections.append((redirection, Word(position, end, text[position:end])))
            redirection, position = "", end
    if words:
        yield words


def _word_end(text: str, position: int) -> int:
    closers: list[str] = []
    while position < len(text):
        char, pair = text[position], text[position : position + 2]
        quoted = closers[-1:] == ['"']
        if not closers and char in " \t\r\n;&|()<>":
            break
        step = 1
        if closers and char == closers[-1]:
            closers.pop()
        elif pair in _OPENERS and not (quoted and char == "="):
            closers.append(_OPENERS[pair])
            step = 2
        elif char == '"' or (char == "(" and closers[-1:] == [")"]):
            closers.append('"' if char == '"' else ")")
        elif (not quoted or char in "\\`") and (atom := _ATOM.match(text, position)):
            step = len(atom[0])
        position += step
    return position


def is_excused(text: str, failed: str, following: str) -> bool:
    """Does a `||` of the text deal with the pipeline that ended in `failed`, after which `following` ran?"""
    places: list[tuple[tuple[str, ...], bool]] = []  # what precedes each `following`, and whether `||` lies between
    end, follows, before = 0, False, spelling("")
    for words in commands(text):
        if isinstance(words, list):
            between, spelled = text[end : words[0].start], spelling(text[words[0].start : words[-1].end])
            if "||" in between and before == spelling(failed):
                return True  # whether or not the alternative ran: `a | cat || true` has the status of cat
            follows = "||" in between or (follows and "|" in between)  # the whole pipeline
            places += [(before, follows)] if spelled == spelling(following) else []
            end, before = words[-1].end, spelled
    exact = [follows for before, follows in places if before == spelling(failed)]
    return any(exact or [follows for _, follows in places])


def spelling(command: str) -> tuple[str, ...]:
    """A simple command's words, which stay the same however bash lays it out."""
    words = (word.raw for each in commands(command) if isinstance(each, list) for word in each)
    return tuple(word for word in words if word not in ("{", "!"))
