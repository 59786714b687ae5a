import json

import pytest

import graphkiln as gk
from graphkiln.generate.chat import read_template

MESSAGES = [{"role": "user", "content": "<é> {{ 1 + 1 }}"}, {"role": "assistant", "content": "b"}]


@pytest.fixture
def render(tmp_path):
    def call(template, **settings):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
        return read_template(tmp_path).render(MESSAGES)

    return call


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[0].content }}", "<é> {{ 1 + 1 }}"),
        ("{{ messages[0].content | tojson }}", '"<é> {{ 1 + 1 }}"'),
        ("  {% for m in messages %}\n{{ m.role }}{% break %}{% endfor %}\n", "user"),
        ("{% generation %}{{ messages[1].content }}{% endgeneration %}", "b"),
        ("{{ strftime_now('%%') }}", "%"),
        ([{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}], "b"),
    ],
)
def test_what_templates_rely_on(render, template, expected):
    assert render(template) == expected


def test_special_tokens(render):
    tokens = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": None}
    assert render("{{ bos_token }}{{ eos_token }}{{ pad_token }}", **tokens) == "<s></s>"


@pytest.mark.parametrize(
    ("template", "error", "complaint"),
    [
        ("{{ raise_exception('roles must alternate') }}", gk.InputError, "roles must alternate"),
        ("{% for %}", gk.ModelError, "not valid"),
        ("{{ messages.__class__.__name__ }}", gk.ModelError, "not safe"),
        ("{{ messages.clear() }}", gk.ModelError, "not safe"),
    ],
)
def test_refusals(render, template, error, complaint):
    with pytest.raises(error, match=complaint):
        render(template)


def test_a_folder_may_have_none(tmp_path):
    assert read_template(tmp_path) is None
