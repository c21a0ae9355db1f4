"""Envs that existed before a task's callable returned them. They are the user's to close."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import FunctionType
from typing import Any, final
from weakref import WeakValueDictionary

import gymnasium as gym

from everlearn.core.errors import UsageError
from everlearn.envs.identity.introspection import find_variables
from everlearn.envs.vector import FirstSubEnv, is_vector_env
from everlearn.envs.wrappers import Env

NEW_ENV_HINT = "The callable must make a new env on every call."

# Keyed by id, because an env need not be hashable.
_returned_envs: WeakValueDictionary[int, Env] = WeakValueDictionary()
_reused_envs: WeakValueDictionary[int, Env] = WeakValueDictionary()
_views_by_vector_env: WeakValueDictionary[int, FirstSubEnv] = WeakValueDictionary()


@final
class BorrowedEnv(gym.Wrapper[Any, Any, Any, Any]):
    """A prebuilt env, which `close` leaves open."""

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(**keywords)

    def close(self) -> None:
        pass


def call_factory(factory: Callable[..., Env], kwargs: Mapping[str, Any]) -> Env:
    """Call `factory`. The result is a `BorrowedEnv` if it referred to that env beforehand."""
    values: tuple[Any, ...] = (*_iterate_references(factory), *kwargs.values())
    prebuilt_envs = [value.unwrapped for value in values if isinstance(value, gym.Env)]
    env = factory(**kwargs)
    if is_vector_env(env):
        return _open_vector_env(env, [value.unwrapped for value in values if is_vector_env(value)])
    if not isinstance(env, gym.Env):
        return env  # The caller reports it.
    if any(env.unwrapped is other for other in prebuilt_envs):
        return BorrowedEnv(env)
    envs = _reused_envs if id(env.unwrapped) in _returned_envs else _returned_envs
    envs[id(env.unwrapped)] = env.unwrapped
    return env


def _open_vector_env(env: Any, prebuilt_envs: list[Any]) -> FirstSubEnv:
    previous_view = _views_by_vector_env.get(id(env.unwrapped))
    if previous_view is not None and not previous_view.is_closed:
        raise UsageError(f"The callable returned the same vector env twice. {NEW_ENV_HINT}")
    view = FirstSubEnv(env, is_borrowed=any(env.unwrapped is other for other in prebuilt_envs))
    _views_by_vector_env[id(env.unwrapped)] = view
    return view


def is_reused(env: Env) -> bool:
    """Return whether `call_factory` has returned this env more than once without borrowing it."""
    return id(env.unwrapped) in _reused_envs


def _iterate_references(factory: Any) -> Iterator[object]:
    """Yield the bound arguments, defaults, closure variables and globals that `factory` reads."""
    while isinstance(factory, partial):
        yield from (*factory.args, *factory.keywords.values())
        factory = factory.func
    function = getattr(factory, "__func__", factory)
    if isinstance(function, FunctionType):
        yield from function.__defaults__ or ()
        yield from (function.__kwdefaults__ or {}).values()
        yield from find_variables(function).values()
