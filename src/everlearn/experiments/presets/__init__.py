"""The experiment files that ship with everlearn. Each one's first line describes it."""

from importlib import resources

from everlearn.core.errors import create_unknown_name_error


def list_presets() -> list[str]:
    """Return the sorted names of the presets."""
    files = (entry.name for entry in resources.files(__name__).iterdir())
    return sorted(name.removesuffix(".toml") for name in files if name.endswith(".toml"))


def read_preset(name: str) -> str:
    """Return the text of a preset's experiment file."""
    if name not in list_presets():
        raise create_unknown_name_error("preset", name, list_presets())
    return (resources.files(__name__) / f"{name}.toml").read_text(encoding="utf-8")
