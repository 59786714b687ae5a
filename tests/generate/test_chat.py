import dataclasses
import enum
import json
from types import MappingProxyType

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.generate.chat import read_template

MESSAGES = [{"role": "user", "content": "<é> {{ 1 + 1 }}"}, {"role": "assistant", "content": "b"}]


@pytest.fixture
def render(tmp_path):
    def call(template, messages=MESSAGES, **settings):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
        return read_template(tmp_path).render(messages)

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


class Role(str, enum.Enum):  # noqa: UP042  Its str() is "Role.ASSISTANT".
    ASSISTANT = "assistant"


@dataclasses.dataclass
class Call:
    name: str
    arguments: dict


class Answer:
    def model_dump(self):
        return {"role": "assistant", "audio": None, "tool_calls": [Call(**CALL)]}


CALL = {"name": "f", "arguments": {"city": None, "days": [1, 2], "rate": 0.5, "exact": True}}
UNTIDY_CALL = {
    np.str_("name"): np.str_("f"),
    "arguments": MappingProxyType(
        {"city": None, "days": (np.int64(1), 2), "rate": np.float32(0.5), "exact": np.True_}
    ),
}


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": [CALL]},
        {"role": Role.ASSISTANT, "tool_calls": (UNTIDY_CALL,)},
        Answer(),
        MappingProxyType({"role": np.str_("assistant"), "tool_calls": np.array([CALL])}),
    ],
)
def test_a_template_sees_messages_as_plain_data(render, message):
    clean = [{"role": "assistant", "tool_calls": [CALL]}]
    assert render("{{ messages }}{{ messages | tojson }}", (message,)) == repr(clean) + json.dumps(clean)


@pytest.mark.parametrize("content", [np.arange(3), np.str_("a"), np.float64(1), [np.int8(1)]], ids=repr)
def test_a_template_cannot_call_the_methods_of_what_a_message_holds(render, tmp_path, content):
    template = "{% set c = messages[0].content %}{{ (c.tofile or c[0].tofile)(bos_token) }}"
    with pytest.raises(gk.InputError):
        render(template, [{"role": "user", "content": content}], bos_token=str(tmp_path / "written"))
    assert not (tmp_path / "written").exists()


def circular():
    message = {"role": "user"}
    message["content"] = [message]
    return message


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (
            {"role": "user", "content": [{"text": b"a"}]},
            r"\[0\]\['content'\]\[0\]\['text'\] is of type bytes",
        ),
        ({"role": "user", "content": {print: 1}}, "a key of"),
        ({"role": "user", "content": {(1, 2): 1}}, "neither text nor a number"),
        ({"role": "user", "content": None}, "other than None"),
        ("Hi", "must be a dict, not str"),
        (circular(), "contains itself"),
    ],
)
def test_a_message_that_is_not_data_is_refused(render, message, complaint):
    with pytest.raises(gk.InputError, match=complaint):
        render("", [message])
