"""Rejects integers written like `30.000`, which is 30 in TOML and 30,000 in many locales."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from everlearn.core.errors import UsageError

_AMBIGUOUS_NUMBER = re.compile(r"(?<![\w.])[1-9][\d_]*(\.\d{3})+(?![\w.])")


def require_unambiguous_integer(name: str, text: str) -> None:
    """Raise `UsageError` if `text` has a number whose dot may be a thousands separator."""
    if match := _AMBIGUOUS_NUMBER.search(text):
        literal = match[0]
        integer_part, _, fraction = literal.partition(".")
        alternative = f", or {integer_part} if the dot is a decimal point" * (fraction == "000")
        raise UsageError(
            f"{name} must be an integer, and {literal} is ambiguous. "
            f"Write {literal.replace('.', '_')}{alternative}."
        )


def require_unambiguous_integers(
    literals: Mapping[str, Any], field_types: Mapping[str, Any]
) -> None:
    """Check every integer field of `literals`, a nested table whose floats are still source text.

    `field_types` maps `key` or `group.key` to the field's annotation.
    """
    for path, text in _iterate_strings(literals, ()):
        if "kwargs" in path:  # The env's constructor defines these types.
            continue
        # The parent key is the field for per-recipe values such as `steps.fast`.
        candidates = (".".join(path[-2:]), path[-1], *path[-2:-1])
        name = next((candidate for candidate in candidates if candidate in field_types), None)
        if name and _collect_number_types(field_types[name]) == {int}:
            require_unambiguous_integer(name, text)


def _iterate_strings(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_strings(item, path)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _iterate_strings(item, (*path, *key.split(".")))


def _collect_number_types(annotation: Any) -> set[type]:
    if annotation in (int, float):
        return {annotation}
    return set().union(*map(_collect_number_types, get_args(annotation)))
