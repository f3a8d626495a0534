import ast

import pytest

from colabguard.state.bindings import only_binds


def numbers():
    yield 1


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("lines = (line.strip() for line in open('a'))", "lines"),
        ("it = iter(loader)\nx, y = next(it)\nprint(x.shape)", "it"),
        ("stream = numbers()", "stream"),
        ("def rows():\n    yield load()\nstream = rows()", "stream"),
        ("import sqlite3\ndb = sqlite3.connect('a')\ncursor = db.cursor()\ncursor.execute('select 1')", "db"),
        ("thread = threading.Thread(target=app.run)\nthread.start()", "thread"),
        ("x, y = next(iter(loader))", None),
        ("it = iter(loader)\nout = model(next(it))", None),
        ("it = iter(loader)\nfor x in it:\n    pass", None),
        ("rows = list(map(load, paths))", None),
        ("data = data.map(tokenize)", None),
        ("pool = Pool(2)\nimages = pool.map(load, paths)", None),
        ("thread = Thread(target=train)\nthread.start()\nthread.join()", None),
        ("it = iter(load_everything())", None),
        ("it = iter(data)\nget_ipython().system('python train.py')", None),
        ("x = 1", None),
    ],
)
def test_only_a_cell_that_does_no_work_stays_in_the_kernel(source, name):
    assert only_binds(ast.parse(source), {"numbers": numbers}) == name
