import ast

import pytest

from colabguard.launch import intents


def fetch():
    pass


NAMESPACE = {"fetch": fetch, "small": "org/model-bnb-4bit", "off": False, "options": {"load_in_8bit": True}}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("Model.from_pretrained('a', load_in_4bit=True)", True),
        ("config = BitsAndBytesConfig()\nModel.from_pretrained('a', quantization_config=config)", True),
        ("Model.from_pretrained(small)", True),
        ("Model.from_pretrained('a', **options)", True),
        ("given = dict(load_in_4bit=True)\nModel.from_pretrained('a', **given)", True),
        ("Model.from_pretrained('a', **{'load_in_4bit': True})", True),
        ("Model.from_pretrained('a')  # load_in_4bit=True", False),
        (
            "from x import BitsAndBytesConfig\nprint('no load_in_4bit, not a-bnb-4bit')\nModel.from_pretrained('a')",
            False,
        ),
        ("Model.from_pretrained('a', load_in_4bit=off, quantization_config=None)", False),
    ],
)
def test_quantizing_is_told_from_the_call(source, expected):
    assert intents.loads_quantized(ast.parse(source), NAMESPACE) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("for n in range(4):\n    Thread(target=fetch).start()\nprint(', '.join(names), os.path.join(a, b))", True),
        ("def begin():\n    Timer(1, lambda: 0).start()\nbegin()", True),
        ("class Worker(threading.Thread): pass\nWorker().start()", True),
        ("pool = ThreadPoolExecutor()\njobs = [pool.submit(fetch, n) for n in set(names)]", True),
        ("with ThreadPoolExecutor() as pool:\n    pool.submit(fetch)", False),
        ("values = [pool.submit(fetch).result()]", False),
        ("thread = Thread(target=fetch)\nthread.start()\nthread.join(5)", False),
        ("Thread(target=server.serve_forever).start()", False),
        ("Thread(target=fetch, daemon=True).start()\nmodel.fit(x)", False),
    ],
)
def test_only_threads_that_nobody_waits_for_count(source, expected):
    assert intents.leaves_threads(ast.parse(source), NAMESPACE) == expected


def test_a_layers_kernel_is_not_the_notebooks():
    assert not intents.talks_to_kernel(ast.parse("get_ipython().system('ls')\nkernel = layer.kernel"))
    assert intents.talks_to_kernel(ast.parse("shell = get_ipython()\nshell.kernel.do_shutdown(True)"))
