import io

import pytest
from support.language_model import write_folder

import graphkiln as gk
from graphkiln.cli.terminal import say_more

USER = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(
    ("words", "prompt", "options"),
    [
        ("Hi", [USER], {}),
        ("- --system Brief", [{"role": "system", "content": "Brief"}, USER], {}),
        ("Hi --raw --temperature 2 --top-k 9 --seed 4", "Hi", {"temperature": 2, "top_k": 9, "seed": 4}),
    ],
)
def test_it_prints_what_the_generator_gives(graphkiln, tmp_path, monkeypatch, capsys, words, prompt, options):
    tokens = list(gk.Generator(write_folder(tmp_path)).stream(prompt, 12, **options))
    say_more("".join(token.text for token in tokens) + "\n")
    expected = capsys.readouterr().out
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Hi".encode("utf-8-sig"))))
    status, out, err = graphkiln(f"generate . {words} --max-tokens 12 --stats")
    assert (status, out) == (0, expected)
    assert err.startswith(f"{len(tokens)} tokens: the first after")


def test_a_model_without_a_template_continues_the_text(graphkiln, tmp_path):
    (write_folder(tmp_path) / "chat_template.jinja").unlink()
    assert graphkiln("generate . Hi --max-tokens 9") == graphkiln("generate . Hi --max-tokens 9 --raw")
    assert "no chat template" in graphkiln("generate . Hi --system Brief").err


def test_a_terminal_that_knows_only_ascii(graphkiln, tmp_path, monkeypatch):
    write_folder(tmp_path)
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert graphkiln("generate . Hi --raw --max-tokens 30").status == 0
    assert b"\\ufffd" in written.getvalue()


def test_generated_text_cannot_steer_the_terminal(capsys):
    say_more("a\x1b[2J\r\n\t👩\u200d💻")
    assert capsys.readouterr().out == "a\\x1b[2J\\r\n\t👩\u200d💻"
