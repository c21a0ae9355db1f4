"""Generate api.md from the docstrings of `everlearn.__all__`. `make docs` runs this script."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

OUTPUT_PATH = Path(__file__).with_name("api.md")
SOURCE_DIRECTORY = Path(__file__).parents[1] / "src"
LINE_LENGTH = 96
HEADER = """\
# API reference

Everything that `import everlearn as el` exports. `make docs` generates this page from the
docstrings. [Settings](settings.md) lists the keys of `settings`.
"""

Exports = dict[str, griffe.Class | griffe.Function]
Section = griffe.DocstringSectionKind
Parameter = griffe.ParameterKind
VARIADIC_PREFIXES = {Parameter.var_positional: "*", Parameter.var_keyword: "**"}


def load_exports(package: str = "everlearn", directory: Path = SOURCE_DIRECTORY) -> Exports:
    """Return the exported classes and functions by name, without importing the package."""
    module = griffe.load(package, search_paths=[directory], allow_inspection=False)
    return {name: _resolve_alias(module[name]) for name in sorted(module.exports, key=str.lower)}


def get_members(entry: griffe.Object, exports: Exports) -> Iterator[griffe.Object]:
    """Yield a class's public methods and properties, unless an exported base documents them."""
    if not entry.is_class:
        return
    exported_paths = {export.path for export in exports.values()}
    exported_bases = [base for base in entry.mro() if base.path in exported_paths]
    for name, member in entry.all_members.items():
        member = _resolve_alias(member)
        is_public = not name.startswith("_") or name == "__call__"
        has_own_docstring = member.parent is entry and member.docstring
        is_documented_in_base = any(name in base.all_members for base in exported_bases)
        if is_public and (has_own_docstring or not is_documented_in_base):
            is_internal_override = name == "forward" and not member.docstring
            if (member.is_function or member.docstring) and not is_internal_override:
                yield member


def get_parameters(entry: griffe.Object) -> list[griffe.Parameter]:
    """Return the parameters of a function, or those of a class's constructor."""
    if entry.is_attribute:
        return []
    parameters = [p for p in entry.parameters if p.name not in ("self", "cls")]
    if entry.is_class and "__init__" not in entry.all_members and _is_record(entry):
        return [
            griffe.Parameter(name, annotation=field.annotation, default=field.value)
            for name, field in entry.attributes.items()
            if field.annotation and not field.is_alias and "property" not in field.labels
        ]
    return parameters


def parse_sections(entry: griffe.Object) -> list[griffe.DocstringSection]:
    """Parse the docstring of a function, or those of a class and its constructor."""
    constructor = entry.members.get("__init__")
    docstrings = [entry.docstring, constructor and constructor.docstring]
    return [
        section
        for docstring in docstrings
        if docstring
        for section in docstring.parse(
            "google", warnings=False, returns_multiple_items=False, returns_named_value=False
        )
    ]


def find_undocumented(exports: Exports) -> list[str]:
    """List the exported callables and public methods that lack a docstring or a parameter."""
    missing = []
    for export in exports.values():
        bases = export.mro() if export.is_class else []
        for entry in (export, *get_members(export, exports)):
            sections = parse_sections(entry)
            if not sections:
                missing.append(entry.path)
            if entry is export:  # A subclass inherits the descriptions of its base's fields.
                sections += [section for base in bases for section in parse_sections(base)]
            described_names = {
                item.name.lstrip("*")
                for section in sections
                if section.kind in (Section.parameters, Section.attributes)
                for item in section.value
                if item.description
            }
            if entry.is_class:
                described_names |= {name for name, m in entry.attributes.items() if m.docstring}
            missing += [
                f"{entry.path}({parameter.name})"
                for parameter in get_parameters(entry)
                if parameter.name not in described_names
            ]
    return missing


def render_reference(exports: Exports) -> str:
    """Return the Markdown page."""
    blocks = [HEADER + "\n| name | summary |\n|---|---|"]
    for name, export in exports.items():
        summary = export.docstring.value.partition("\n\n")[0] if export.docstring else ""
        blocks[0] += f"\n| [`{name}`](#{name.lower()}) | {_format_cell(summary)} |"
        blocks += _render_entry(f"## {name}", export)
        members = list(get_members(export, exports))
        sections = [s for s in parse_sections(export) if s.kind is Section.attributes]
        attributes = {item.name: item.description for s in sections for item in s.value}
        attributes |= {m.name: m.docstring.value for m in members if m.is_attribute}
        if attributes:
            blocks.append(_render_table("attribute", attributes))
        for method in (member for member in members if member.is_function):
            blocks += _render_entry(f"### {name}.{method.name}", method)
    return "\n\n".join(blocks) + "\n"


def _resolve_alias(entry: griffe.Object | griffe.Alias) -> griffe.Object:
    return entry.final_target if entry.is_alias else entry


def _is_record(entry: griffe.Class) -> bool:
    return any(str(base).endswith(("Struct", "NamedTuple")) for base in entry.bases)


def _render_entry(heading: str, entry: griffe.Class | griffe.Function) -> list[str]:
    if entry.is_class:
        bases = f"({', '.join(map(str, entry.bases))})" if entry.bases else ""
        constructor = _format_signature("__init__", entry) if get_parameters(entry) else "..."
        code = f"class {entry.name}{bases}:\n{textwrap.indent(constructor, '    ')}"
    else:
        code = "\n".join(_format_signature(entry.name, f) for f in entry.overloads or [entry])
    # `render_reference` merges the attributes with the properties.
    sections = [s for s in parse_sections(entry) if s.kind is not Section.attributes]
    return [heading, f"```py\n{code}\n```", *map(_render_section, sections)]


def _format_signature(name: str, entry: griffe.Class | griffe.Function) -> str:
    parts, has_star = ["self"] * (entry.is_class or entry.parent.is_class), False
    if {"staticmethod", "classmethod"} & entry.labels:
        parts = []
    for parameter in get_parameters(entry):
        prefix = VARIADIC_PREFIXES.get(parameter.kind, "")
        if parameter.kind is Parameter.keyword_only and not has_star:
            parts.append("*")
        has_star |= parameter.kind in (Parameter.keyword_only, Parameter.var_positional)
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = None if prefix else _resolve_constant(parameter.default, entry)
        parts.append(f"{prefix}{parameter.name}{annotation}" + f" = {default}" * bool(default))
    returns = f" -> {entry.returns}" if entry.is_function and entry.returns else ""
    signature = f"def {name}({', '.join(parts)}){returns}: ..."
    if len(signature) > LINE_LENGTH:
        lines = "".join(f"    {part},\n" for part in parts)
        signature = f"def {name}(\n{lines}){returns}: ..."
    return signature


def _resolve_constant(default: griffe.Expr | str | None, entry: griffe.Object) -> object:
    """Replace a reference to one of the package's constants by its value."""
    if isinstance(default, griffe.ExprName | griffe.ExprAttribute):
        path = default.canonical_path
        if (
            path.startswith(f"{entry.package.name}.")
            and entry.modules_collection[path].is_attribute
        ):
            return _resolve_constant(entry.modules_collection[path].value, entry)
    return default


def _render_table(column: str, descriptions: dict[str, str]) -> str:
    rows = [f"| `{name}` | {_format_cell(text)} |" for name, text in descriptions.items()]
    return "\n".join([f"| {column} | description |", "|---|---|", *rows])


def _render_section(section: griffe.DocstringSection) -> str:
    if section.kind is Section.text:
        return section.value
    if section.kind is Section.parameters:
        return _render_table("parameter", {item.name: item.description for item in section.value})
    if section.kind is Section.raises:
        return "\n\n".join(f"**Raises** `{i.annotation}`: {i.description}" for i in section.value)
    if section.kind in (Section.returns, Section.yields):
        return f"**{section.kind.value.capitalize()}:** {section.value[0].description}"
    if section.kind is Section.admonition:
        return f"**{section.title}:** {section.value.description}"
    raise ValueError(f"Docstring sections of kind {section.kind.value!r} are not supported.")


def _format_cell(text: str) -> str:
    return re.sub(r"\s+", " ", text).replace("|", r"\|")


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(load_exports()), encoding="utf-8")
