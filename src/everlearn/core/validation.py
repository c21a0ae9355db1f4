"""Validation and type conversion of user-provided values."""

from collections.abc import Mapping
from functools import cache
from math import isfinite
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from everlearn.core.errors import UsageError, create_unknown_name_error


def convert_to_builtins(value: Any) -> Any:
    """Return `value` with NumPy's numbers and arrays replaced by Python's."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    if type(value) is dict:
        return {key: convert_to_builtins(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(convert_to_builtins(item) for item in value)
    return value


def validate_value(name: str, value: Any, annotation: Any) -> Any:
    """Convert `value` to `annotation`, or raise `UsageError`. `1e5` is a valid integer."""
    if isinstance(value := convert_to_builtins(value), float) and not isfinite(value):
        raise UsageError(f"{name} must be a finite number, not {value!r}.")
    try:
        return msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError as error:
        literals = [a for a in (annotation, *get_args(annotation)) if get_origin(a) is Literal]
        if literals and (isinstance(value, str) or literals == [annotation]):
            raise create_unknown_name_error(name, value, get_args(literals[0])) from None
        reason = str(error).replace("`", "")
        raise UsageError(f"{name} cannot be {value!r}. {reason}.") from None


@cache
def get_field_types(struct: type) -> dict[str, Any]:
    """Return the annotation of each field of a `msgspec.Struct` or a dataclass."""
    if issubclass(struct, msgspec.Struct):
        return {field.name: field.type for field in msgspec.structs.fields(struct)}
    return get_type_hints(struct, include_extras=True)


def validate_fields(
    struct: type, values: Mapping[str, Any], category: str, prefix: str = ""
) -> dict[str, Any]:
    """Convert `values` to the types of `struct`'s fields. Unknown keys raise `UsageError`."""
    types = get_field_types(struct)
    for key in values:
        if key not in types:
            raise create_unknown_name_error(
                category, f"{prefix}{key}", (prefix + name for name in types)
            )
    return {key: validate_value(prefix + key, value, types[key]) for key, value in values.items()}
