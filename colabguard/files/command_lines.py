"""Reads from a command line which files its programs will write, make, move and remove."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import re
import shutil
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass, field

from colabguard.files import log
from colabguard.knobs import programs, shell

# These change no file, or may as well run twice. darknet is the trainer itself, and writes the same names again.
_HARMLESS = re.compile(
    r"echo|printf|cat|tac|head|tail|[efz]?grep|rg|wc|cut|tr|diff|cmp|ls|tree|stat|file|du|df|free|ps|top|uname|lscpu|nproc"
    r"|date|pwd|which|type|whoami|hostname|printenv|nvidia-smi|sleep|wait|kill|pkill|true|false|:|test|\[\[?|exit|set|unset"
    r"|popd|for|case|esac|fi|done|\}|read|shift|trap|ulimit|basename|dirname|realpath|readlink|seq|\w+sum"
    r"|chmod|apt|apt-get|dpkg|ffprobe|darknet"
)
_UNKNOWN = "\0"  # stands for a word that only the shell can expand
_MOST_MEMBERS = 100  # of a tar file, which has no index


@dataclass
class CommandLine:
    cwd: str
    written: list[tuple[str, str]] = field(default_factory=list)  # single files, each with how
    removed: list[str] = field(default_factory=list)
    moved: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)  # what appears at or in these is the line's doing
    refilled: list[str] = field(default_factory=list)  # targets that a second run gives the same contents
    archives: list[tuple[str, str]] = field(default_factory=list)  # that are not there yet, and where they unpack
    strangers: list[str] = field(default_factory=list)  # the programs of which none of this is known
    around: list[str] = field(default_factory=list)  # the paths that those name, and the folders that they run in
    moves_blindly: bool = False  # nobody can tell from where

    def read(self, text: str, depth: int = 0) -> None:
        variables, redirections, outside = dict(os.environ), list[tuple[str, shell.Word]](), list[str]()
        for words in itertools.chain(shell.commands(text, redirections), [""]):
            for operator, target in redirections:
                if ">" in operator and not operator.endswith("&"):
                    self._writes(self._expanded(target, variables), ">>" in operator)
            redirections.clear()
            if words == "(":
                outside.append(self.cwd)
            elif words == ")" and outside:
                self.cwd = outside.pop()
            elif isinstance(words, list):
                argv = [each for word in words for each in self._expanded(word, variables)]
                variables |= {match[1]: match[2] for match in map(programs.ASSIGNMENT.match, argv) if match}
                self.run(argv, depth)

    def run(self, argv: Sequence[str], depth: int = 0) -> None:
        if not (argv := argv[programs.program_index(argv) :]):
            return
        name, operands = os.path.basename(argv[0]), [each for each in argv[1:] if not each.startswith("-")]
        if name in ("cd", "pushd"):
            self.cwd = self._path(operands[0] if operands else os.path.expanduser("~"))
        elif name == "tee":
            self._writes(operands, not {"-a", "--append"}.isdisjoint(argv))
        elif depth < 4 and (script := self._shell_text(argv, operands)) is not None:
            cwd = self.cwd
            self.read(script, depth + 1)
            self.cwd = cwd
        elif not (_HARMLESS.fullmatch(name) or programs.is_installer(argv) or self._is_hooked(argv)):
            is_plain = _UNKNOWN not in "".join((self.cwd, *argv))
            if not (is_plain and operands and self._knows(name, argv, operands)):
                self._stranger(name, [each.rpartition("=")[2] for each in argv[1:] if each[:1] != "-" or "=" in each])
                self.moves_blindly |= "mv" in (name, *argv[1:])

    def _knows(self, name: str, argv: Sequence[str], operands: list[str]) -> bool:
        """Take in a common tool. False for any other, and for a rare use of one."""
        paths = list(map(self._path, operands))
        if name == "rm":
            self.removed += paths
        elif name in ("mkdir", "touch"):
            self._refills(*(path for path in paths if not os.path.lexists(path)))
        elif name in ("cp", "ln", "mv") and len(paths) > 1 and not _value(argv, "-t", "--target-directory"):
            return self._copies(name, operands[:-1], paths[-1])
        elif name == "git" and operands[0] == "clone" and (address := next(filter(_is_address, operands), None)):
            self._refills(
                self._path(_last_part(address).removesuffix(".git")) if address == operands[-1] else paths[-1]
            )
        elif name in ("wget", "curl", "gdown"):
            return self._downloads(name, argv)
        elif name == "zip" and not any(re.fullmatch(r"-\w*m\w*|--move", each) for each in argv):
            self._writes([operands[0] + ".zip" * (not os.path.splitext(operands[0])[1])], appends=False)
        elif name == "tar" and re.fullmatch(r"-?\w*c\w*f", argv[1]) and argv[2:] and "--remove-files" not in argv:
            self._writes([argv[2]] * (argv[2] != "-"), appends=False)
        elif name == "unzip":
            self._unpacks(paths[0], _value(argv, "-d") or ".")
        elif name == "tar" and re.fullmatch(r"-?\w*x\w*", argv[1]):
            archive = _value(argv, "-f", "--file") or "".join(argv[2:3])
            self._unpacks(self._path(archive), _value(argv, "-C", "--directory") or ".")
            return not any(each.startswith(("--strip", "--transform")) for each in argv)
        else:
            return False
        return True

    def _copies(self, name: str, sources: list[str], destination: str) -> bool:
        is_folder = os.path.isdir(destination) and destination not in self.removed
        for source in sources:
            target = (
                os.path.normpath(f"{destination}/{os.path.basename(source.rstrip('/'))}") if is_folder else destination
            )
            if f"{self.cwd}/".startswith(f"{target}/"):  # others write there too
                return False
            if name == "cp" and os.path.isfile(self._path(source)) and (is_folder or os.path.isfile(target)):
                self.written.append((target, log.OVERWRITTEN))
            else:
                self.targets.append(target)
        self.moved += map(self._path, sources if name == "mv" else ())
        return True

    def _downloads(self, name: str, argv: Sequence[str]) -> bool:
        addresses = list(filter(_is_address, argv))
        if output := _value(
            argv, *{"wget": ("-O", "--output-document"), "curl": ("-o", "--output")}.get(name, ("-O",))
        ):
            self._refills(*[self._path(output)] * (output != "-"))
        elif name == "gdown" or not addresses or not {"-r", "-i", "-J", "--content-disposition"}.isdisjoint(argv):
            return False
        else:
            folder = _value(argv, "-P", "--directory-prefix") or "."
            for path in (self._path(f"{folder}/{_last_part(each)}") for each in addresses):
                numbered = (f"{path}.{number}" for number in itertools.count(1))  # as wget names a second copy
                self._refills(path, next(each for each in numbered if not os.path.lexists(each)))
        return True

    def _unpacks(self, archive: str, folder: str) -> None:
        if not os.path.isdir(folder := self._path(folder)):
            self._refills(folder)
        elif (names := members(archive)) is None:
            self.archives.append((archive, folder))
        else:
            self._refills(*(os.path.join(folder, name) for name in names))

    def _refills(self, *paths: str) -> None:
        self.targets += paths
        self.refilled += paths

    def _writes(self, names: list[str], appends: bool) -> None:
        if _UNKNOWN in "".join((self.cwd, *names)):
            self._stranger("a redirection", [])
        else:
            self.written += [(self._path(name), log.APPENDED if appends else log.OVERWRITTEN) for name in names]

    def _stranger(self, name: str, words: list[str]) -> None:
        self.strangers.append(name)
        paths = (*map(self._path, words), os.getcwd() if _UNKNOWN in self.cwd else self.cwd)
        self.around += (path for path in paths if _UNKNOWN not in path)

    def _shell_text(self, argv: Sequence[str], operands: list[str]) -> str | None:
        if os.path.basename(argv[0]) in (*programs.SHELLS, "source", ".") and operands:
            is_inline = any(re.fullmatch(r"-\w*c\w*", each) for each in argv[1 : argv.index(operands[0], 1)])
            return operands[0] if is_inline else _head(self._path(operands[0]))
        text = _head(self._path(argv[0])) if "/" in argv[0] else None
        return text if text and re.match(r"#!.*\b(?:ba|da|z)?sh\b", text) else None

    def _is_hooked(self, argv: Sequence[str]) -> bool:
        """True for a Python that will join the attempt."""
        if programs.is_tool(argv) or _UNKNOWN in argv[0]:
            return False
        if programs.is_python(argv[0]):
            return not any(re.fullmatch(r"-[A-Za-z]*[EIS][A-Za-z]*", each) for each in argv[1:2])
        found = self._path(argv[0]) if "/" in argv[0] else shutil.which(argv[0])
        return bool(found and re.match(r"#!.*python", _head(found, 200) or ""))

    def _expanded(self, word: shell.Word, variables: dict[str, str]) -> list[str]:
        if (value := word.value(variables)) is not None:
            return [value]
        if match := programs.ASSIGNMENT.match(word.raw):
            return [f"{match[1]}={_UNKNOWN}"]
        pattern = shell.Word(0, 0, word.raw.replace("*", "\\*").replace("?", "\\?")).value(variables)
        can_match = pattern and _UNKNOWN not in pattern + self.cwd and os.path.isdir(self.cwd)
        return (sorted(glob.glob(pattern or "", root_dir=self.cwd)) if can_match else []) or [_UNKNOWN]

    def _path(self, name: str) -> str:
        if _UNKNOWN in (path := os.path.normpath(os.path.join(self.cwd, name))):
            return _UNKNOWN
        return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def members(archive: str) -> set[str] | None:
    """The names at the top of an archive, or None if it cannot be read."""
    import tarfile
    import zipfile

    with contextlib.suppress(OSError, EOFError, tarfile.TarError, zipfile.BadZipFile):
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                names = zipped.namelist()
        else:
            with tarfile.open(archive) as packed:
                names = [each.name for each in itertools.islice(packed, _MOST_MEMBERS)]
        tops = {os.path.normpath(name).split("/")[0] for name in names} - {"", ".", ".."}
        return tops if len(tops) == 1 or len(names) != _MOST_MEMBERS else None
    return None


def _value(argv: Sequence[str], *flags: str) -> str | None:
    """What follows one of these flags. A short one may be the last of several, as in `-qO`."""
    for word, following in zip(argv[1:], [*argv[2:], ""], strict=True):
        for flag in flags:
            if word == flag or (len(flag) == 2 and re.fullmatch(rf"-[A-Za-z]+{flag[1]}", word)):
                return following
            if word.startswith(f"{flag}="):
                return word.partition("=")[2]
    return None


def _is_address(word: str) -> bool:
    return "://" in word or word.endswith(".git")


def _last_part(address: str) -> str:
    return urllib.parse.unquote(address.rstrip("/").rpartition("/")[2])


def _head(path: str, size: int = 2**17) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return os.fsdecode(file.read(size))
    return None
