"""The import rules that the import linter cannot see, because `everlearn` exports lazily."""

import ast
import subprocess
import sys
from pathlib import Path

import everlearn as el

PACKAGE_DIRECTORY = Path(el.__file__).parent
EXTENSION_API_MODULES = tuple(
    f"everlearn.{name}"
    for name in "core backend envs networks policies replay methods.base methods.rollouts".split()  # noqa: SIM905
)


def list_root_imports(path):
    """Return the names that a file imports with `from everlearn import`."""
    return [
        alias.name
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module == "everlearn"
        for alias in node.names
        if alias.name != "__version__"
    ]


def test_every_exported_name_resolves():
    lazy_names = {name for names in el._NAMES_BY_MODULE.values() for name in names}
    assert lazy_names <= set(el.__all__)
    assert [getattr(el, name).__name__ for name in el.__all__] == el.__all__


def test_imports_from_the_root_package_respect_the_layers():
    imports = {path: list_root_imports(path) for path in PACKAGE_DIRECTORY.rglob("*.py")}
    assert any(imports.values())
    for path, names in imports.items():
        assert not names or path.is_relative_to(PACKAGE_DIRECTORY / "methods"), path
        for name in names:
            assert name in el.__all__, (path, name)
            assert getattr(el, name).__module__.startswith(EXTENSION_API_MODULES), (path, name)


def test_importing_any_package_or_the_command_imports_no_torch():
    packages = [
        ".".join(path.parent.relative_to(PACKAGE_DIRECTORY.parent).parts)
        for path in PACKAGE_DIRECTORY.rglob("__init__.py")
    ]
    script = f"""
import sys, {", ".join(packages)}
assert not {{"torch", "gymnasium", "numpy"}} & set(sys.modules)
import everlearn.cli.main
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
