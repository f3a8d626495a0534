"""A loop that is killed and resumed ends as it does unguarded, whatever it does to what it goes over."""

import random
import subprocess
import sys

import pytest

SET_UP = """
import itertools, os, random, signal, types
KERNEL = os.getpid()
def step(moment):
    "Dies once, in the iteration of that number."
    with open("marks", "a") as file:
        file.write("x")
    if os.getpid() != KERNEL and os.path.getsize("marks") == moment:
        os.kill(os.getpid(), signal.SIGKILL)
class Shuffled:
    def __init__(self, items):
        self.items, self.rng = items, random.Random(0)
    def __iter__(self):
        return iter(self.rng.sample(self.items, len(self.items)))
def grow():
    global count
    count += 1
"""
FRESH = """
todo, words, count, seen = [3, 1, 4, 1, 5, 9, 2, 6], set("abcdefgh"), 6, []
table, rows = dict(zip("abcdef", range(6))), [{"n": n % 2} for n in range(6)]
box = types.SimpleNamespace(numbers=iter(range(7)), bits=Shuffled([0, 1] * 3), n=7)
random.seed(0)
open("marks", "w").close()
"""
# The order of a set differs between processes, so what is done for each of its items is compared without order.
STATE = "sorted(map(repr, seen)) if unordered else seen, todo, sorted(words), count, table, rows, random.random()"
HEADS = [
    *("range(len(todo))", "range(count)", "range(box.n)", "range(max(todo))", "todo", "todo[1:]", "list(todo)"),
    *("sorted(todo)", "reversed(todo)", "enumerate(todo, len(seen))", "zip(todo, itertools.count(len(todo)))"),
    *("itertools.product(todo[:3], box.bits.items[:2])", "itertools.product(todo, [0])", "table.items()"),
    *("list(table.values())", "list(rows)", "box.numbers", "box.bits", "zip(*[todo, todo])"),
]
SETS = ["words", "list(words)", "words | {'z'}", "zip(words, itertools.repeat(0))", "tuple(words)"]
BODIES = [
    *("todo and todo.pop()", "todo and todo.pop(0)", "len(todo) < 11 and todo.append(len(todo))", "todo.reverse()"),
    *("random.shuffle(todo)", "grow()", "box.n -= 1", "table['f'] += 1", "rows.insert(0, rows.pop())"),
    "type(item) is dict and item.update(n=item['n'] + len(seen))",
    "type(item) is dict and rows.__setitem__(-1, dict(rows[-1]))",
]


def compare(kernel, head, body, moment, start):
    """Returns how many iterations ran twice."""
    cell = f"for item in {head}:\n    step({moment})\n    seen.append(repr(item))\n    " + "\n    ".join(body)
    fresh = f"{FRESH}unordered = {'words' in head}"
    kernel.ok(f"{fresh}\n{cell}")
    expected, iterations = kernel.value(f"({STATE}), len(seen)")
    kernel.ok(fresh)
    kernel.guard(cell, f"--checkpoint-every 0 --start {start} --no-dashboard")
    assert kernel.value(STATE) == expected, cell
    return len((kernel.cwd / "marks").read_text()) - iterations


@pytest.fixture
def notebook(kernel):
    kernel.ok(SET_UP)
    return kernel


def test_generated_loops_killed_at_random_points_end_as_unguarded(notebook):
    chance = random.Random(12)
    redone = [compare(notebook, head, chance.sample(BODIES, 3), chance.randint(3, 4), "fork") for head in HEADS + SETS]
    assert redone.count(1) > len(redone) / 2  # so it is not by starting again that they agree


@pytest.mark.parametrize("head", ["words", "list(words)"])
def test_a_set_keeps_its_order_in_a_new_process(notebook, head):
    assert compare(notebook, head, ["pass"], 5, "spawn") == 1


@pytest.mark.parametrize("body", ["todo.pop()", "todo.append(0)", "todo.clear()"])
def test_the_head_is_not_evaluated_on_the_changed_state(notebook, body):
    assert compare(notebook, "range(max(todo) - len(todo) + 5)", [body], 4, "fork") == 1


def test_a_loop_whose_items_are_not_certain_begins_again_and_says_so(notebook):
    notebook.ok(FRESH)
    cell = "open('before', 'a', 1).write('x\\n')\nfor bit in box.bits:\n    step(4)\n    seen.append(bit)"
    reply = notebook.guard(cell, "--checkpoint-every 0")
    assert notebook.value("seen == list(Shuffled([0, 1] * 3)), open('before').read()") == (True, "x\n")
    assert "The loop on line 3 began again" in reply.text


def test_a_size_that_is_lowered_out_of_sight_does_not_leave_the_old_steps(notebook):
    notebook.write("config.json", '{"batch_size": 20}')
    notebook.ok("""
        import json, pathlib
        class Settings:
            size = property(lambda _: json.loads(pathlib.Path("config.json").read_text())["batch_size"])
        settings = Settings()
    """)
    cell = """
        seen = []
        for at in range(0, 100, settings.size):
            if at == 40 and settings.size > 10:
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
            seen += range(at, at + settings.size)
    """
    notebook.guard(cell, "--checkpoint-every 0")
    assert notebook.causes() == ["gpu_oom", None] and notebook.value("seen") == list(range(100))


@pytest.mark.parametrize(
    ("items", "body", "result"),
    [
        ("rows", "rows[len(seen)] += 10", "[11, 12, 13, 14, 15] [1, 2, 3, 4, 5]"),
        ("iter([1, 3, 2, 4, 5] if os.path.exists('killed') else rows)", "pass", "[1, 2, 3, 4, 5] [1, 3, 2, 4, 5]"),
        ("iter([1, 5, 3, 4, 2] if os.path.exists('killed') else rows)", "pass", "[1, 2, 3, 4, 5] [1, 5, 3, 4, 2]"),
    ],
    ids=["written into", "another last item", "another order between the same ends"],
)
def test_resumable_neither_repeats_nor_loses_an_item(tmp_path, items, body, result):
    (tmp_path / "loop.py").write_text(f"""
import os, colabguard
rows, seen = [1, 2, 3, 4, 5], []
for item in colabguard.resumable({items}):
    if len(seen) == 3 and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), 9)
    {body}
    seen.append(item)
print(rows, seen)
""")
    command = [sys.executable, "-m", "colabguard", "run", "--checkpoint-every", "0", "--", sys.executable, "loop.py"]
    assert result in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
