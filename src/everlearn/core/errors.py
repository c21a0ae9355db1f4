"""Exception and warning types, and functions that build their messages."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_MAX_NAMES_LISTED = 12


class UsageError(ValueError):
    """An invalid argument, setting or env. The message names the cause and the remedy."""


class RunError(RuntimeError):
    """A foreseeable failure of a valid request, such as an env that raises or a diverging loss."""


class DivergenceError(RunError):
    """A loss or a weight became infinite or NaN. The argument is the step count."""

    def __str__(self) -> str:
        return (
            f"The loss diverged at step {self.args[0]:,}. Lower learning_rate, or set "
            "reward_scaling and observation_scaling to 'fitted'."
        )


class StopLearning(Exception):  # noqa: N818  (like StopIteration, it is not an error)
    """Raise this in a callback or `on_progress` to end a stage early and keep its weights."""


class UsageWarning(UserWarning):
    """A request that is valid, but unlikely to have the intended effect."""


def print_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Print a warning without its source line. Replaces `warnings.showwarning`."""
    print(f"Warning: {message}", file=sys.stderr)


def create_unknown_name_error(
    category: str, name: object, valid: Iterable[str], hint: str = ""
) -> UsageError:
    """Create the error for a `name` that is not in `valid`, suggesting the closest match."""
    by_lowercase = {choice.lower(): choice for choice in valid}
    nearest = get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=0.5)
    sentences = [f"Unknown {category} {name!r}."]
    if nearest:
        sentences.append(f"Did you mean {by_lowercase[nearest[0]]!r}?")
    if by_lowercase and (not nearest or len(by_lowercase) <= _MAX_NAMES_LISTED):
        choices = list(by_lowercase.values())
        if len(choices) <= 4 * _MAX_NAMES_LISTED:
            sentences.append(f"Choose from: {', '.join(choices)}.")
    return UsageError(" ".join([*sentences, hint]).strip())


@contextmanager
def prefix_errors(subject: str) -> Iterator[None]:
    """Prefix `subject` to the message of a `UsageError` raised inside the block."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{subject}: {error}") from error.__cause__
