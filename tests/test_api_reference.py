"""docs/api.md is current, and describes every parameter of the exported API."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import everlearn as el

SAMPLE_PACKAGE = '''
from dataclasses import dataclass

__all__ = ["Config", "Model", "train"]
DEFAULT_RATE = 0.5

class _Base:
    def fit(self, data):
        """Fit the model."""

class Model(_Base):
    """A model.

    Args:
        width: The number of units.
    """

    def __init__(self, width, depth): ...
    def reset(self): ...
    def _update(self, batch): ...

@dataclass
class Config:
    """A configuration.

    Attributes:
        seed: The random seed.
    """

    seed: int
    gamma: float

def train(model, *, rate: float = DEFAULT_RATE) -> None:
    """Train a model.

    Args:
        model: A `Model`
            or a | b.
    """
'''


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "docs/generate_api.py"))


@pytest.fixture(scope="module")
def exports(generator):
    return generator.load_exports()


@pytest.fixture
def sample_exports(generator, tmp_path):
    (tmp_path / "sample.py").write_text(SAMPLE_PACKAGE, encoding="utf-8")
    return generator.load_exports("sample", tmp_path)


def test_the_reference_is_current(generator, exports):
    assert set(exports) == set(el.__all__)
    is_current = generator.OUTPUT_PATH.read_text("utf-8") == generator.render_reference(exports)
    assert is_current, "Run `make docs`."


def test_every_exported_callable_describes_its_parameters(generator, exports):
    assert generator.find_undocumented(exports) == []


def test_missing_descriptions_are_found(generator, sample_exports):
    assert sorted(generator.find_undocumented(sample_exports)) == [
        "sample.Config(gamma)",
        "sample.Model(depth)",
        "sample.Model.reset",
        "sample._Base.fit(data)",
        "sample.train(rate)",
    ]


def test_signatures_and_parameters_are_rendered(generator, sample_exports):
    lines = generator.render_reference(sample_exports).splitlines()
    assert "def train(model, *, rate: float = 0.5) -> None: ..." in lines
    assert r"| `model` | A `Model` or a \| b. |" in lines
    assert "### Model.fit" in lines
