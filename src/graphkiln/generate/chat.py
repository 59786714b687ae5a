"""A model's chat template. It is a program that came with the model, so it runs in Jinja's sandbox."""

import json
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from graphkiln.errors import InputError, ModelError
from graphkiln.generate.folder import read_json, read_text
from graphkiln.generate.messages import plain_messages


class ChatTemplate:
    """Rendered with the settings and the functions that templates written for `transformers` rely on."""

    def __init__(self, text: str, special_tokens: dict[str, Any], path: Path) -> None:
        self._path = path
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's escapes for HTML.
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: time.strftime(form))
        try:
            self._template = environment.from_string(text, special_tokens)
        except (jinja2.TemplateError, RecursionError) as error:
            raise ModelError(f"the chat template in '{self._path}' is not valid: {error}") from None

    def render(self, messages: Iterable[object]) -> str:
        """The conversation, up to where the assistant's answer starts."""
        plain = plain_messages(messages)
        try:
            return self._template.render(messages=plain, add_generation_prompt=True, tools=None)
        except jinja2.exceptions.SecurityError as error:
            raise ModelError(f"the chat template in '{self._path}' is not safe: {error}") from None
        except Exception as error:  # A template can fail in any way in which Python can.
            raise InputError(f"the chat template does not accept these messages: {error}") from None


def read_template(folder: Path) -> ChatTemplate | None:
    """A template has a file of its own, or is among the tokenizer's settings."""
    settings_path, own_path = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    settings = read_json(settings_path) if settings_path.exists() else {}
    special_tokens = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    if own_path.exists():
        return ChatTemplate(read_text(own_path), special_tokens, own_path)
    text = settings.get("chat_template")
    if isinstance(text, list):
        named = (entry for entry in text if isinstance(entry, dict) and entry.get("name") == "default")
        text = next(named, {}).get("template")
    return ChatTemplate(text, special_tokens, settings_path) if isinstance(text, str) else None


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
