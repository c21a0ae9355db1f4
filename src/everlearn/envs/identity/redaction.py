"""Replacing values that may be secret, such as tokens, by hashes in what is stored."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from everlearn.core.errors import UsageError
from everlearn.envs.identity.code_digest import find_string_constants
from everlearn.envs.registry import is_gymnasium_id

_HASH = r"#[0-9a-f]{16}"
_NUMERIC_TEXT = re.compile(r"(?:True|False|None|inf|nan|e[-+]|\.(?!\.)|[-\d\[\]{}:, ])*")
_STRING_OR_DELIMITER = re.compile(r"""(['"])(?:\\.|(?!\1).)*(?:\1|$)|[\[\]{}(),]""")


def normalize_definition(stored: Mapping[str, str]) -> dict[str, str]:
    """Convert a task definition of any version to the current form. Other keys are unchanged.

    The values that a callable refers to are hashed. So is each value in `kwargs` that holds more
    than numbers, booleans and None, unless the env is one of Gymnasium's own.
    """
    definition = dict(stored)
    env = definition.get("env", "")
    if not re.fullmatch(rf"'.*|[\w<>]*({_HASH})?", env):
        definition["env"] = re.split(r"[^\w<>]", env)[0] + hash_text(env)
    if "kwargs" in definition and not is_gymnasium_id(env.strip("'")):
        entries = map(_redact_entry, _split_entries(definition["kwargs"]))
        definition["kwargs"] = "{" + ", ".join(entries) + "}"
    return definition


def redact_kwargs(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return `kwargs`, which must be JSON data, with each string value replaced by its hash."""
    return {key: _map_strings(hash_text, value) for key, value in kwargs.items()}


def recover_kwargs(kwargs: Mapping[str, Any], source: Any) -> dict[str, Any]:
    """Undo `redact_kwargs` for strings that occur in the code of `source`, such as a mode name."""

    def recover_string(key: str, text: str) -> str:
        if not re.fullmatch(_HASH, text):
            return text
        for constant in find_string_constants(source):
            if hash_text(constant) == text:
                return constant
        raise UsageError(
            f"kwargs[{key!r}] holds a string that may be secret, so the saved agent has only its "
            "hash. Pass the Task instead of its name (--task module:name)."
        )

    return {k: _map_strings(partial(recover_string, k), value) for k, value in kwargs.items()}


def _map_strings(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def hash_text(text: str) -> str:
    """Return the hash that is stored in place of `text`."""
    return "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _split_entries(text: str) -> Iterator[str]:
    """Yield the top-level entries in the fingerprint of a dict, which may be truncated."""
    text = text.removeprefix("{").removesuffix("}")
    start = depth = 0
    for token in _STRING_OR_DELIMITER.finditer(text):
        depth += (token[0] in "[{(") - (token[0] in "]})")
        if token[0] == "," and depth == 0:
            yield text[start : token.start()].strip()
            start = token.end()
    yield text[start:].strip()


def _redact_entry(entry: str) -> str:
    key = match[0] if (match := re.match(r"'\w+': ", entry)) else ""
    value = entry.removeprefix(key)
    is_safe = re.fullmatch(_HASH, value) or _NUMERIC_TEXT.fullmatch(value)
    return entry if is_safe else key + hash_text(value)
