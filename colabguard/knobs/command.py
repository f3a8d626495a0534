"""Report and lower the sizes of a command: its flags, its config files and its shell scripts."""

from __future__ import annotations

import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from colabguard.knobs import configs, shell
from colabguard.knobs.configs.copies import write_copy
from colabguard.knobs.configs.document import contents
from colabguard.knobs.fitting import fit_once, knob_at
from colabguard.knobs.flags import COMMAND_LINE, fit_flags
from colabguard.knobs.programs import ASSIGNMENT, SHELLS, is_tool, program_index, script_index, spans_nodes
from colabguard.probe import Probe
from colabguard.records import Origin, events, facts
from colabguard.system.places import BOOT, describe

_UNKNOWN = "\0"  # stands for a word that only the shell can expand
_OUTPUT = re.compile(r"-o|-*(?:\w+[-_.])*(?:out|output|outfile|save|dump|export|results?|report)(?:[-_]\w+)*")
_LONGEST_ARGUMENT = 120_000  # Linux allows 128 KiB


def fit_command(command: str, cwd: str, probe: Probe) -> str:
    """A shell command line or script with lower sizes. Everything else in it stays as it is."""
    return _Fitter(probe, cwd).text(command) if probe.hooked else command


def fit_argv(argv: Sequence[str], cwd: str, probe: Probe) -> list[str]:
    """A list of arguments with lower sizes, the program first."""
    return [word for words in _Fitter(probe, cwd).argv(argv, COMMAND_LINE) for word in words]


def preview(command: str, cwd: str, probe: Probe) -> None:
    """Report the knobs of a command, its configs and its Python scripts. Nothing is run."""
    from colabguard.knobs.survey import survey

    _Fitter(probe, cwd, visit=survey).text(command)


@dataclass
class _Fitter:
    probe: Probe
    cwd: str
    scripts: tuple[str, ...] = ()  # the shell scripts that we are inside of, outermost first
    visit: Callable[[Sequence[str], str, Probe], None] | None = None

    def text(self, text: str) -> str:
        commands = list(shell.commands(text))
        # A variable that is set in two places may hold either value.
        settings = Counter(re.findall(r"(?<![\w.-])(?:(?:for|read)\s+(?:-\w+\s+)*|(?=\w+\+?=))([A-Za-z_]\w*)", text))
        variables = {name: value for name, value in os.environ.items() if name not in (*settings, "PWD")}
        outside: list[str] = []
        edits: list[tuple[shell.Word, str]] = []
        for words in commands:
            if words == "(":
                outside.append(self.cwd)
            elif words == ")":
                self.cwd = outside.pop() if outside else self.cwd
            elif isinstance(words, list):
                argv = [_argument(word, {**variables, "PWD": self.cwd}) for word in words]
                edits += self.simple(words, argv, text)
                for match in map(ASSIGNMENT.match, argv if program_index(argv) == len(argv) else ()):
                    if match and settings[match[1]] == 1 and _UNKNOWN not in match[2]:
                        variables[match[1]] = match[2]
        for word, new in reversed(edits):
            text = text[: word.start] + new + text[word.end :]
        return text

    def simple(self, words: list[shell.Word], argv: list[str], text: str) -> list[tuple[shell.Word, str]]:
        start = program_index(argv)
        if argv[start : start + 1] in (["cd"], ["pushd"]):
            self.enter(argv[-1], words[-1].raw)
        line = text.count("\n", 0, words[0].start) + 1
        fitted = self.argv(argv, describe(self.scripts[-1], line) if self.scripts else COMMAND_LINE)
        edits = []
        for index, (word, old, new) in enumerate(zip(words, argv, fitted, strict=True)):
            if index < start and word.raw.startswith("PYTHONPATH="):
                edits.append((word, _keep_boot(word.raw)))
            elif new != [old]:
                edits.append((word, _spell(word.raw, old, new)))
        return edits

    def enter(self, folder: str, raw: str) -> None:
        if folder != _UNKNOWN:
            self.cwd = os.path.normpath(os.path.join(self.cwd, folder))
        elif self.scripts and "dirname" in raw:
            self.cwd = os.path.normpath(os.path.dirname(self.scripts[-1]) + raw.rpartition(")")[2].replace('"', ""))

    def argv(self, argv: Sequence[str], place: str) -> list[list[str]]:
        """The words that take the place of each word."""
        start = program_index(argv)
        program = argv[start:]
        if program and is_tool(program):
            return [[word] for word in argv]
        before = [[self.assignment(word, place)] for word in argv[:start]]
        if not program:
            return before
        if spans_nodes(argv, os.environ):
            self.probe.emit(events.SpansNodes())
        if self.visit:
            self.visit(program, self.cwd, self.probe)
        flags = fit_flags(program, self.cwd, self.probe, place)
        fitted = [[self.config(word) if _may_be_config(program, index) else word] for index, word in enumerate(flags)]
        for index, words in self.shell_script(program).items():
            fitted[index] = words
        return before + fitted

    def assignment(self, word: str, place: str) -> str:
        if match := re.fullmatch(r"(\w+)=([0-9]{1,9})", word):
            knob = knob_at([match[1]], int(match[2]), match[1], place, Origin.FLAG, self.probe)
            if knob and (value := fit_once(knob, self.probe)) != knob.value:
                return f"{match[1]}={value}"
        return word

    def config(self, word: str) -> str:
        flag = re.match(r"[-+]{0,2}[\w.-]+=|", word)
        prefix = flag[0] if flag else ""
        path = os.path.join(self.cwd, word[len(prefix) :])
        if not configs.is_config(path, given=True) or not (document := configs.read(path, self.probe)):
            return word
        if facts.Opened(os.path.realpath(path)) in self.probe.plan.facts:
            return word
        copy = configs.fit_copy(document, self.probe, neighbours=True)
        return prefix + copy if copy else word

    def shell_script(self, argv: Sequence[str]) -> dict[int, list[str]]:
        """Replacements that make a shell run the fitted text of its script, under the script's own name."""
        name = os.path.basename(argv[0])
        if name not in (*SHELLS, "source", "."):
            shebang = self.interpreter(argv[0])
            text = self.script(argv[0]) if shebang else None
            return {0: [*shebang, "-c", text, argv[0]]} if text else {}
        operands = (i for i in range(1, len(argv)) if argv[i][:1] not in "-+")
        index = next((i for i in operands if not re.fullmatch(r"[-+]\w*[oO]", argv[i - 1])), 0)
        if not index or _UNKNOWN in argv[index]:
            return {}
        if any(re.fullmatch(r"-\w*c\w*", option) for option in argv[1:index]):
            return {index: [replace(self).text(argv[index])]}
        if not (text := self.script(argv[index], sourced=name not in SHELLS)):
            return {}
        return {index: ["-c", text, argv[index]] if name in SHELLS else [text]}

    def interpreter(self, program: str) -> list[str]:
        """The shell that would run `./train.sh`."""
        path = os.path.join(self.cwd, program)
        data = contents(path) if "/" in program else None
        if not data or not os.access(path, os.X_OK):
            return []
        line = os.fsdecode(data.partition(b"\n")[0])
        words = line[2:].split() if line.startswith("#!") else ["bash"] if program.endswith(".sh") else []
        return words if any(os.path.basename(word) in SHELLS for word in words[:2]) and "-" not in words else []

    def script(self, name: str, *, sourced: bool = False) -> str | None:
        """A script's fitted text or, for `source`, the path of a copy. None if nothing changes."""
        path = os.path.normpath(os.path.join(self.cwd, name))
        data = contents(path)
        if not data or b"\0" in data or len(data) > _LONGEST_ARGUMENT or path in self.scripts:
            return None
        if sourced and b"BASH_SOURCE" in data:  # it would take the copy's folder for its own
            return None
        text = replace(self, scripts=(*self.scripts, path)).text(os.fsdecode(data))
        if text == os.fsdecode(data):
            return None
        if not sourced:  # under -c, bash leaves BASH_SOURCE empty
            return re.sub(r"\$(\{?)BASH_SOURCE\b(?:\[0\])?(?!\[)", r"$\g<1>0", text)
        try:
            return write_copy(path, os.fsencode(text), self.probe.folder, neighbours=True)
        except OSError:
            return None


def _may_be_config(argv: Sequence[str], index: int) -> bool:
    """True if the word may name a config. A Python file does where a script is given it, or its name says so."""
    flag = argv[index].partition("=")[0] if "=" in argv[index] else argv[index - 1] if index else ""
    if _OUTPUT.fullmatch(flag):  # what the program writes must not go to a copy
        return False
    script = script_index(argv) if argv[index].endswith(".py") else -1
    if script is None:
        return index > 0 and bool(re.search("conf|cfg", " ".join(argv[index - 1 : index + 1]), re.IGNORECASE))
    return index > max(script, 0)


def _argument(word: shell.Word, variables: dict[str, str]) -> str:
    value = word.value(variables)
    if value is None:
        match = ASSIGNMENT.match(word.raw)
        return f"{match[1]}={_UNKNOWN}" if match else _UNKNOWN
    return value


def _spell(raw: str, old: str, new: list[str]) -> str:
    """The new words in the shell's language, with the user's quotes where only a number changed."""
    if len(new) == 1 and old.rstrip("0123456789") == new[0].rstrip("0123456789") and "$" not in raw:
        return re.sub(r"[0-9]+(?=[^0-9]*$)", new[0][len(old.rstrip("0123456789")) :], raw)
    return shlex.join(new)


def _keep_boot(raw: str) -> str:
    """The assignment with the folder that brings our hooks into Python, which `PYTHONPATH=.` would drop."""
    value = raw.removeprefix("PYTHONPATH=")
    if re.search(r":\$\{?PYTHONPATH\b|\$PYTHONPATH:|\$\{PYTHONPATH\}:", value):
        # Without us the variable would be empty here, and an empty entry means the working directory.
        return raw + ":" if os.environ.get("PYTHONPATH", BOOT) == BOOT else raw
    if BOOT in value or "PYTHONPATH" in value:
        return raw
    return f"PYTHONPATH={shlex.quote(BOOT)}" + (f":{value}" if value.strip("\"'") else "")
