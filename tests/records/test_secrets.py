"""Secrets reach neither checkpoints nor the history, and a run still goes on from its checkpoint."""

import io

import pytest

from colabguard.records import secrets
from colabguard.state import masks

TOKEN, SHAPELESS = "hf_" + "Q" * 34, "zebra7-crossing-at-noon"
SET_UP = f"""
import colabguard, os
def fetch(name):
    return open("vault").read().split()[name == "other"]
open("vault", "w").write("{TOKEN} {SHAPELESS}")
"""
LOOP = """
    print("epoch", epoch)
    assert epoch < 3 or os.path.exists("go-on")
"""
CELLS = {
    "environment": ('os.environ["SERVICE_KEY"] = fetch("other")', 'os.environ["SERVICE_KEY"]', SHAPELESS),
    "variable": (
        'login = fetch("hf")\nheaders = {"Authorization": f"Bearer {login}"}',
        "headers['Authorization'][7:]",
        TOKEN,
    ),
    "header": ('headers = {"Authorization": "Bearer " + fetch("other")}', "headers['Authorization'][7:]", SHAPELESS),
    "setting": ('config = {"api_key": fetch("other")}', "config['api_key']", SHAPELESS),
    "function": (f'def ask():\n    return "{TOKEN}"', "ask()", TOKEN),
}


def holding(folder, secret):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]
    assert files
    return [path.name for path in files if secret.encode() in path.read_bytes()]


@pytest.mark.parametrize("kind", CELLS)
def test_a_checkpoint_holds_no_secret_and_a_new_kernel_goes_on_from_it(new_kernel, kind):
    statement, expression, secret = CELLS[kind]
    cell, options = f"{statement}\nfor epoch in range(5):{LOOP}", "--checkpoint-dir drive --checkpoint-every 0"
    first = new_kernel()
    first.ok(SET_UP)
    first.guard(cell, options, fails=True)
    assert not holding(first.cwd / "drive", secret)
    first.close()
    first.close = lambda: None
    second = new_kernel(cwd=first.cwd)
    second.ok(SET_UP + "open('go-on', 'w').close()")
    assert second.guard(cell, options).stdout.split()[1::2] == ["3", "4"]
    assert second.value(expression) == secret


def test_a_secret_that_cannot_be_had_again_never_comes_back_as_its_mask(new_kernel):
    cell, options = f"token = fetch('hf')\nfor epoch in range(5):{LOOP}", "--checkpoint-dir drive --checkpoint-every 0"
    first = new_kernel()
    first.ok(SET_UP)
    first.guard(cell, options, fails=True)
    first.close()
    first.close = lambda: None
    second = new_kernel(cwd=first.cwd)
    second.ok(SET_UP.replace("Q", "R") + "open('go-on', 'w').close()")
    assert "could not be had again" in second.guard(cell, options).text
    assert second.value("token") == TOKEN.replace("Q", "R")


def test_a_resumable_loops_checkpoint_holds_none_either(kernel, start):
    kernel.ok(SET_UP)
    cell = f"""
def train():
    config = {{"api_key": fetch("other")}}
    for epoch in colabguard.resumable(range(5), config):{LOOP.replace("    ", "        ")}
    return config
config = train()
"""
    options = f"--checkpoint-dir drive --checkpoint-every 0 --start {start}"
    kernel.guard(cell, options, fails=True)
    assert not holding(kernel.cwd / "drive", SHAPELESS)
    (kernel.cwd / "go-on").touch()
    assert kernel.guard(cell, options).stdout.split()[1::2] == ["3", "4"]
    assert kernel.value("config") == {"api_key": SHAPELESS}


@pytest.mark.parametrize(
    "ending", ["raise ValueError(f'refused: {value}')", "print(f'Error: {value}', flush=True)\nos.abort()"]
)
def test_a_secret_of_the_environment_reaches_neither_the_history_nor_the_page(new_kernel, ending):
    kernel = new_kernel()
    kernel.ok(SET_UP)
    kernel.guard(f"os.environ['SERVICE_KEY'] = value = fetch('other')\n{ending}", fails=True)
    kernel.ok("os.environ.pop('SERVICE_KEY', None); os.mkdir('pages'); colabguard.last_run().save('pages/run.html')")
    assert not holding(kernel.root / "home", SHAPELESS) and not holding(kernel.cwd / "pages", SHAPELESS)
    assert "abort" in ending or "refused: ***" in (kernel.cwd / "pages/run.html").read_text()


@pytest.fixture
def nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())


def test_a_secret_is_masked_wherever_a_chunk_ends(nothing_known):
    secrets.learn("password", secret := "größe-1234")
    for at in range(40):
        data, masking = b"." * at + secret.encode() + b"." * 20, masks.Masking()
        masked = b"".join(masking.chunks(io.BytesIO(data), 16))
        assert secret.encode() not in masked and len(masked) == len(data)
        assert masks.unmasked(masked, masks.secrets_behind(masking.used)) == data


def test_words_and_settings_are_no_secrets(nothing_known):
    secrets.learn_variables({"token": "internationalism", "eos_token": "<|endoftext|>", "key": "validation_loss"})
    secrets.learn_text('tokenizer_name = "bert-base-uncased-2"\nmax_tokens = 1234567890123')
    secrets.learn("GOOGLE_APPLICATION_CREDENTIALS", "/content/key.json", in_environment=True)
    assert not secrets.known()


def test_a_line_that_was_cut_within_a_secret_shows_none_of_it(nothing_known):
    secrets.learn_text(f"%env DATABASE_PASSWORD={SHAPELESS}")
    assert secrets.redacted(f"refused: {SHAPELESS[:15]}...") == "refused: ***..."
