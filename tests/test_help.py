"""Every public name has a docstring, and every command explains itself."""

import inspect
import shlex
from functools import cached_property

import pytest

import everlearn as el
from everlearn.cli.main import app

COMMANDS = [name for name in app if not name.startswith("-")]


def list_public_members(cls):
    """The methods and properties that everlearn gives a class, inherited ones included."""
    descriptor_types = (property, cached_property, classmethod, staticmethod)
    return {
        name
        for base in cls.__mro__
        if base.__module__.startswith("everlearn.")
        for name, member in vars(base).items()
        if not name.startswith("_")
        and (inspect.isfunction(member) or isinstance(member, descriptor_types))
    }


def strip_formatting(text):
    """Text without its layout and marks, which the help screen changes."""
    return "".join(filter(str.isalnum, text))


@pytest.fixture
def get_help(run_command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    return lambda name: run_command(name, "--help").stdout


@pytest.mark.parametrize("name", el.__all__)
def test_a_public_name_and_its_members_have_docstrings(name):
    public = getattr(el, name)
    assert public.__doc__
    assert not public.__doc__.startswith(f"{name}(")  # Dataclasses and named tuples make one up.
    members = list_public_members(public) if inspect.isclass(public) else ()
    assert [member for member in members if not inspect.getdoc(getattr(public, member))] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_s_help_describes_every_parameter(name, get_help):
    arguments = app[name].assemble_argument_collection(parse_docstring=True)
    parameters = inspect.signature(app[name].default_command).parameters
    assert {argument.field_info.name for argument in arguments} == set(parameters)
    help_text = strip_formatting(get_help(name))
    for argument in arguments:
        assert argument.parameter.help, argument.name
        assert strip_formatting(argument.parameter.help) in help_text, argument.name


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_s_help_has_an_example_that_parses(name, get_help):
    lines = map(str.strip, get_help(name).splitlines())
    examples = [line for line in lines if line.startswith(f"everlearn {name} ")]
    assert examples
    for example in examples:
        app.parse_args(shlex.split(example.partition(" > ")[0])[1:], exit_on_error=False)
