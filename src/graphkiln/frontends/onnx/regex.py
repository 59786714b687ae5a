"""Translates RE2's regular expressions, which ONNX uses, into Python's.

The two differ mostly in how they name sets of characters, so each named set is spelt out as ranges.
"""

import re
import sys
import unicodedata
from functools import cache
from itertools import groupby

from graphkiln.errors import UnsupportedError
from graphkiln.ops.tokens import LongestMatch

_POSIX = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_PERL = {"d": _POSIX["digit"], "w": _POSIX["word"], "s": r"\t\n\f\r "}
_RESPELT = {r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", "(?<": "(?P<"}

_ESCAPE = r"\\Q.*?(?:\\E|\Z)|\\[pPx]\{[^}]*\}|\\[pP].|\\."
_NAMED = r"\[:\^?[a-z]+:\]"
_SET = rf"\[(?P<negation>\^?)(?P<members>\]?(?:{_NAMED}|{_ESCAPE}|[^\]\\])*+)\]"


def compile_re2(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(re.sub(rf"(?s){_SET}|{_ESCAPE}|\(\?<(?=\w)", _translate, pattern))
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise UnsupportedError(f"the pattern {pattern!r} cannot be read: {error}") from None


def longest_match(pattern: str) -> LongestMatch:
    """With no alternatives and a single, greedy repetition, Python tries the longest match first."""
    skeleton = re.sub(rf"(?s){_SET}|{_ESCAPE}|\(\?", "a", pattern)
    return LongestMatch(compile_re2(pattern), "|" not in skeleton and sum(map(skeleton.count, "*+?{")) <= 1)


def _translate(match: re.Match[str]) -> str:
    if match["members"] is not None:
        members = re.sub(rf"(?s){_NAMED}|{_ESCAPE}|[\[&~|]", _translate_member, match["members"])
        return f"[{match['negation']}{members}]"
    ranges = _named_ranges(match[0])
    return _RESPELT.get(match[0]) or (_literal(match[0]) if ranges is None else f"[{ranges}]")


def _translate_member(match: re.Match[str]) -> str:
    return _named_ranges(match[0]) or (_literal(match[0]) if match[0][1:] else re.escape(match[0]))


def _literal(escape: str) -> str:
    if escape.startswith(r"\Q"):
        return re.escape(escape[2:].removesuffix(r"\E"))
    return re.escape(chr(int(escape[3:-1], 16))) if escape.startswith(r"\x{") else escape


@cache
def _named_ranges(token: str) -> str | None:
    """What goes between brackets for a named set of characters. None if the token is something else."""
    if token.startswith("[:"):
        if (name := token.strip("[:^]")) not in _POSIX:
            raise ValueError(f"there is no class {token}")
        return _complement(_POSIX[name]) if "^" in token else _POSIX[name]
    if token[1:].lower() in _PERL:
        return _PERL[token[1]] if token[1].islower() else _complement(_PERL[token[1].lower()])
    if token[1:2] not in ("p", "P"):
        return None
    name, wanted = token[2:].strip("{^}"), (token[1] == "p") != ("^" in token)
    inside = [
        name == "Any" or unicodedata.category(chr(n)).startswith(name) for n in range(sys.maxunicode + 1)
    ]
    if not name or not any(inside):
        raise ValueError(f"{token} is not one of Unicode's general categories")
    return _ranges([is_inside == wanted for is_inside in inside])


def _complement(ascii_ranges: str) -> str:
    outside = [not re.match(f"[{ascii_ranges}]", chr(code)) for code in range(128)]
    return _ranges(outside) + r"\x80-\U0010ffff"


def _ranges(is_member: list[bool]) -> str:
    runs = [list(run) for inside, run in groupby(range(len(is_member)), is_member.__getitem__) if inside]
    return "".join(rf"\U{run[0]:08x}-\U{run[-1]:08x}" for run in runs)
