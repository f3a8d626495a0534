import codecs
import json
import os

import pytest

from colabguard.knobs import configs

# @ marks the one value that may change.
SAMPLES = {
    "a.yaml": "# batch_size: 64\nnote: |\n  batch_size: 64\ntrain:\n  batch_size: &b @  # x\nval:\n  batch_size: 64\n",
    "flow.yml": "size: 64\nloader: {shuffle: true, Batch_Size: '@'}\ntest: {batch_size: 64}\n",
    "phases.yaml": "batch_size:\n  train: @\n  val: 64\n",
    "stages.yaml": "sizes: {batch_size: [64]}\nstages: [{batch_size: @}, {name: 64}]\n",
    "below.yaml": "größe: 🚀\nbatch_size:\n  # 64\n  @\n",
    "alias.yaml": "first: &a64 !!int @\nloader:\n  batch_size: *a64\n",
    "merge.yaml": "test: &a {batch_size: @}\nval: &b {batch_size: 64}\ntrain:\n  <<: [*a, *b]\n",
    "overridden.yaml": "val: &v {batch_size: 64}\ntrain:\n  <<: *v\n  batch_size: @\n",
    "tags.yaml": "net: !new:a.Net\n  <<: !include b.yaml\n  ? [a, b]\n  : !ref <x>\n---\nbatch_size:\t@\n",
    "jinja.yaml": "{% if big %}\nout: {{ root }}/a\nin: [${root}]\nbatch_size: @\n{% endif %}\n",
    "circle.yaml": "&all\nself: *all\n<<: *all\nbatch_size: @\n",
    "yaml.cfg": "train:\n  batch_size: @\n",
    "flat.conf": "name = a: b: c\nbatch_size = @\n",
    "a.json": '{"é": "\\"batch_size\\": 64", "eval": {"batch_size": 64}, "sizes": [64], "batch_size": "@"}\n',
    "a.toml": 'text = """\nbatch_size = 64\n"""\n[train]\n"batch_size" = @ # 64\n[eval]\nbatch_size = 64\n',
    "inline.toml": "data = { batch_size = @, size = 64 }\neval.batch_size = 64\n",
    "my settings.INI": "[Training]\n; batch_size = 64\nBATCH_SIZE : @ ; 64\nmax_batches = 64\n",
    "config.py": "data = dict(name='é', samples_per_gpu=@)\nval_dataloader = dict(batch_size=64)\n",
    "pipeline.config": "train_config: {\n  # batch_size: 64\n  batch_size: @\n}\neval_config { batch_size: 64 }\n",
    "a.gin": "train.batch_size = @\nevaluate.batch_size = 64\n",
}
ENCODINGS = {
    "plain": str.encode,
    "windows": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
}
DARKNET = "[net]\n#batch=1\nbatch=64\nsubdivisions=@\nmax_batches=64\n\n[convolutional]\nbatch_normalize=1\n"


def fitted(path, probe):
    document = configs.read(str(path), probe)
    return document and configs.fit_document(document, probe)


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
@pytest.mark.parametrize("name", SAMPLES)
def test_only_the_one_value_changes(attempt, write, name, encode):
    text = SAMPLES[name]
    path = write(name, encode(text.replace("@", "64")))
    assert fitted(path, attempt().probe) is None
    retry = attempt((64, 8))
    assert fitted(path, retry.probe) == encode(text.replace("@", "8"))
    [(_, place, _, _)] = retry.changes
    assert place == f"{name}, line {len(text[: text.index('@') + 1].splitlines())}"


def test_bytes_that_are_not_utf8_survive(attempt, write):
    path = write("a.yaml", b"# caf\xe9\nbatch_size: 64\n")
    assert fitted(path, attempt((64, 8)).probe) == b"# caf\xe9\nbatch_size: 8\n"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", SAMPLES)
def test_utf16_is_named(attempt, write, name, encoding):
    retry = attempt((64, 8))
    assert fitted(write(name, SAMPLES[name].replace("@", "64").encode(encoding)), retry.probe) is None
    [note] = retry.notes
    assert name in note and "UTF-16" in note


def test_invalid_yaml_is_named_with_its_line(attempt, write):
    retry = attempt((64, 8))
    assert fitted(write("a.yaml", "batch_size: 64\na: b: c\n"), retry.probe) is None
    assert list(retry.notes) == ["a.yaml was not searched for sizes, because line 2 is not valid YAML."]


def test_endless_yaml_is_given_up(attempt, write):
    doubling = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    assert fitted(write("a.yaml", f"batch_size: 64\na0: &a0 []\n{doubling}"), attempt((64, 8)).probe)
    assert fitted(write("b.yaml", "batch_size: 64\na: " + "[" * 1000), attempt((64, 8)).probe) is None


def test_evaluation_does_not_lower_the_training_size_that_it_shares(attempt, write):
    text = "train: &t {batch_size: 64}\nval: {<<: *t}\ntest: {batch_size: @}\n"
    path = write("a.yaml", text.replace("@", "64"))
    assert fitted(path, attempt((64, 8), phase="eval").probe) == text.replace("@", "8").encode()


def test_a_script_without_pyyaml_runs_and_gets_the_config_on_its_command_line(attempt, write):
    write("a.yaml", "batch_size: 64\n")
    write("train.py", "import sys\nsys.modules['yaml'] = None\nprint(open((sys.argv + ['a.yaml'])[1]).read())")
    retry = attempt((64, 8))
    assert retry.output("python train.py") == "batch_size: 64"
    assert "no PyYAML" in " ".join(retry.notes)
    assert retry.output("python train.py a.yaml") == "batch_size: 8"


def test_darknet_keeps_its_batch_and_takes_a_divisor(attempt, write):
    retry = attempt((32, 11))
    assert fitted(write("yolo.cfg", DARKNET.replace("@", "2")), retry.probe) == DARKNET.replace("@", "8").encode()
    [change] = retry.changed
    assert [getattr(change, key) for key in ("name", "old", "new", "size", "fidelity")] == [
        "subdivisions",
        2,
        8,
        8,
        "approximate",
    ]


def test_darknet_gets_subdivisions_where_it_has_none(attempt, write):
    retry = attempt((64, 16))
    assert fitted(write("a.cfg", "[net]\r\nbatch=64\r\n"), retry.probe) == b"[net]\r\nbatch=64\r\nsubdivisions=4\r\n"
    assert retry.changed[0].fidelity == "equivalent"


def test_a_large_file_is_skipped_with_a_note(attempt, write):
    retry = attempt((64, 8))
    assert fitted(write("a.yaml", "batch_size: 64\n" + "#" * configs.LARGEST), retry.probe) is None
    assert list(retry.notes) == ["a.yaml is over 1 MB, so it was not searched for sizes."]


@pytest.mark.parametrize("data", [[{"batch": 64}], {"log": [{"batch": 64}] * 500}], ids=["records", "log"])
def test_data_holds_no_knobs(attempt, write, data):
    assert fitted(write("data.json", json.dumps(data)), attempt((64, 8)).probe) is None


def test_a_pipe_is_not_read(attempt):
    os.mkfifo("pipe.yaml")
    assert configs.read("pipe.yaml", attempt().probe) is None
