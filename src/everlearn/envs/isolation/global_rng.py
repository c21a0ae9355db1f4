"""A private state of the global random generators (NumPy, `random`, torch) for each env.

A step cannot be repeated once it has drawn from the wrong state. An env's state is therefore
installed around every call, however rarely it draws, and each operation here is chosen for speed.
"""

import _random
import ctypes
import random
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar, final

import gymnasium as gym
import numpy as np

from everlearn.core.default_dtype import UserDtypeScope
from everlearn.envs.wrappers import Env

_Result = TypeVar("_Result")
_NumpyState = tuple[Any, dict[str, Any]]


def _map_c_fields(instance: object, c_type: type) -> Any:
    """Return a view of the fields that the extension type `c_type` stores in `instance`."""
    header_size = object.__basicsize__
    view_type = ctypes.c_char * (c_type.__basicsize__ - header_size)
    return view_type.from_address(id(instance) + header_size)


_PYTHON_GLOBAL: Any = random._inst
# An index and 624 words, without pointers. Copying them takes 0.1 µs, whereas `random.getstate`
# and `setstate` convert each word to an int and take 13 µs.
_PYTHON_FIELDS = _map_c_fields(_PYTHON_GLOBAL, _random.Random)
_NUMPY_GLOBAL: Any = np.random.mtrand._rand
# Only read, to detect a change of the bit generator's identity or of the cached Gaussian sample.
_NUMPY_FIELDS = _map_c_fields(_NUMPY_GLOBAL, np.random.RandomState)
_SMALL_BIT_GENERATOR = np.random.SFC64(0)


def _get_numpy_state() -> _NumpyState:
    """Return the global bit generator, and a state that holds the cached Gaussian sample.

    Only `get_state` reads that cache, and it takes 40 µs to copy a Mersenne Twister. It is
    therefore called with a four-word bit generator in the attribute that it copies from.
    """
    bit_generator, _NUMPY_GLOBAL._bit_generator = _NUMPY_GLOBAL._bit_generator, _SMALL_BIT_GENERATOR
    try:
        return bit_generator, _NUMPY_GLOBAL.get_state(legacy=False)
    finally:
        _NUMPY_GLOBAL._bit_generator = bit_generator


def _set_numpy_state(state: _NumpyState) -> None:
    bit_generator, gaussian_cache = state
    np.random.mtrand.set_bit_generator(bit_generator)  # This clears the cache.
    if not gaussian_cache.get("has_gauss"):
        return
    _NUMPY_GLOBAL._bit_generator = _SMALL_BIT_GENERATOR
    try:
        _NUMPY_GLOBAL.set_state(gaussian_cache)
    finally:
        _NUMPY_GLOBAL._bit_generator = bit_generator


def _get_torch_generator() -> Any:
    """Return torch's CPU generator, or None in a process that has not imported torch."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


_lock = threading.RLock()
_is_caller_state_saved = False


def call_preserving_state(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call `function`, then restore the global generators. Nested calls save nothing more."""
    global _is_caller_state_saved
    with _lock:
        if _is_caller_state_saved:
            return function(*arguments)
        torch_generator = _get_torch_generator()
        torch_state = torch_generator and torch_generator.get_state()
        numpy_state = _get_numpy_state()
        python_state = _PYTHON_FIELDS.raw, _PYTHON_GLOBAL.gauss_next
        try:
            _is_caller_state_saved = True
            with UserDtypeScope():
                return function(*arguments)
        finally:
            _is_caller_state_saved = False
            _set_numpy_state(numpy_state)
            _PYTHON_FIELDS.raw, _PYTHON_GLOBAL.gauss_next = python_state
            if torch_generator:
                torch_generator.set_state(torch_state)


@final
class IsolatedGlobalRng(gym.Wrapper[Any, Any, Any, Any]):
    """An env with its own state of the global generators, which `reset` seeds.

    `make_env` runs with seed 0, so what a constructor draws is equal in every instance.
    """

    def __init__(self, make_env: Callable[[], Env]) -> None:
        self._bit_generator = np.random.MT19937(0)
        super().__init__(call_preserving_state(self._call_seeded, 0, make_env))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        # Some envs accept no `options`.
        keywords: dict[str, Any] = {} if options is None else {"options": options}
        return self.call_function(seed, lambda: self.env.reset(seed=seed, **keywords))

    def step(self, action: Any) -> Any:
        return call_preserving_state(self._call_isolated, self.env.step, action)

    def call_function(self, seed: int | None, function: Callable[[], _Result]) -> _Result:
        """Call `function` with this env's state, which is first reseeded unless `seed` is None."""
        return call_preserving_state(lambda: self._call_seeded(seed, function))

    def _call_seeded(self, seed: int | None, function: Callable[[], _Result]) -> _Result:
        """Reseed this env's state unless `seed` is None, and call `function` with it."""
        if seed is not None:
            self._seed = int(seed) % 2**32
            self._numpy_state: _NumpyState = (self._bit_generator, {})
            _set_numpy_state(self._numpy_state)
            np.random.seed(self._seed)
            random.seed(self._seed)
            self._python_state = _PYTHON_FIELDS.raw, _PYTHON_GLOBAL.gauss_next
            self._torch_state: Any = None  # Torch may be imported later.
        return self._call_isolated(function)

    def _call_isolated(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Install this env's state, call `function`, and save the state that it leaves."""
        global _is_caller_state_saved
        torch_generator = _get_torch_generator()
        if self._torch_state is not None:
            torch_generator.set_state(self._torch_state)
        elif torch_generator:
            torch_generator.manual_seed(self._seed)
        _PYTHON_FIELDS.raw, _PYTHON_GLOBAL.gauss_next = self._python_state
        _set_numpy_state(self._numpy_state)
        numpy_fields = _NUMPY_FIELDS.raw
        _is_caller_state_saved = False  # An env may call another task's env.
        try:
            return function(*arguments)
        finally:
            _is_caller_state_saved = True
            if _NUMPY_FIELDS.raw != numpy_fields:
                self._numpy_state = _get_numpy_state()
            self._python_state = _PYTHON_FIELDS.raw, _PYTHON_GLOBAL.gauss_next
            self._torch_state = torch_generator and torch_generator.get_state()
