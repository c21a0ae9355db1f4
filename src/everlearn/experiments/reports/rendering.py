"""Renders the Jinja templates, with all values escaped."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from everlearn.experiments.reports import text

_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: text.escape_control_characters(value) if type(value) is str else value,
)
_TEMPLATES.filters.update(number=text.format_number, count=text.format_count)


def render_template(template: str, **values: object) -> str:
    """Render a file of templates/ with `values`."""
    return _TEMPLATES.get_template(template).render(values)
