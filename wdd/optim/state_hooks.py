"""torch's state-dict hooks, for optimizers that save and load in their own way.

torch calls these hooks from within `Optimizer.state_dict` and `load_state_dict`. A method that replaces
those would never call them, and one that extends them would show them a half-converted state.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

StateDict = dict[str, Any]


def with_save_hooks(save: Callable[[Any], StateDict]) -> Callable[[Any], StateDict]:
    """Decorate a `state_dict`, so that the hooks run once, around the whole of it."""

    @wraps(save)
    def state_dict(self: Any) -> StateDict:
        before, after = self._optimizer_state_dict_pre_hooks, self._optimizer_state_dict_post_hooks
        for hook in before.values():
            hook(self)
        with _emptied(before), _emptied(after):
            saved = save(self)
        return _passed_through(after, self, saved)

    return state_dict


def with_load_hooks(load: Callable[[Any, StateDict], None]) -> Callable[[Any, StateDict], None]:
    """Decorate a `load_state_dict`, so that the hooks run once, around the whole of it."""

    @wraps(load)
    def load_state_dict(self: Any, state_dict: StateDict) -> None:
        before, after = self._optimizer_load_state_dict_pre_hooks, self._optimizer_load_state_dict_post_hooks
        state_dict = _passed_through(before, self, state_dict.copy())
        with _emptied(before), _emptied(after):
            load(self, state_dict)
        for hook in after.values():
            hook(self)

    return load_state_dict


def _passed_through(hooks: dict[int, Any], optimizer: Any, state_dict: StateDict) -> StateDict:
    """Each hook may change the state in place, or return another."""
    for hook in hooks.values():
        replacement = hook(optimizer, state_dict)
        state_dict = state_dict if replacement is None else replacement
    return state_dict


@contextmanager
def _emptied(hooks: dict[int, Any]) -> Iterator[None]:
    """Inside this block, a base class's method finds no hooks to call a second time."""
    kept = dict(hooks.items())
    hooks.clear()
    try:
        yield
    finally:
        hooks.update(kept)
