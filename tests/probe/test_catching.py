import linecache

import pytest

from colabguard.probe import catching


class Shortage(RuntimeError):
    pass


def is_caught(source):
    """Run source as a cell, and say what is found where it calls ask()."""
    filename, answers = f"<ipython-input-1-{abs(hash(source))}>", []
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)

    def ask():
        frames = [each for each in catching.callers() if each.f_code.co_filename == filename]
        answers.append(catching.is_caught(Shortage, frames))

    exec(compile(source, filename, "exec"), {"ask": ask, "Shortage": Shortage})
    (answer,) = answers
    return answer


@pytest.mark.parametrize(
    "source",
    [
        "try: ask()\nexcept: pass",
        "try: ask()\nexcept (KeyError, Shortage): pass",
        "def f(): ask()\ntry: f()\nexcept RuntimeError as e:\n    if 'memory' not in str(e): raise",
        "for _ in [1]:\n    try: ask()\n    except Exception:\n        if _: continue\n        raise",
        "import builtins\ntry: ask()\nexcept builtins.Exception as e: raise ValueError from e",
        "import contextlib\nwith contextlib.suppress(RuntimeError): ask()",
        "kinds = [Shortage]\ntry: ask()\nexcept tuple(kinds): pass",
    ],
)
def test_code_that_may_deal_with_it(source):
    assert is_caught(source)


@pytest.mark.parametrize(
    "source",
    [
        "ask()",
        "try: ask()\nexcept KeyboardInterrupt: pass",
        "try: ask()\nfinally: pass",
        "try: ask()\nexcept BaseException as e:\n    print(e)\n    raise e",
        "try: pass\nexcept Exception: pass\nelse: ask()",
        "try:\n    def f(): ask()\nexcept Exception: pass\nf()",
        "def f(kind):\n    try: ask()\n    except kind: pass\nf(KeyError)",
    ],
)
def test_code_that_lets_it_pass(source):
    assert not is_caught(source)
