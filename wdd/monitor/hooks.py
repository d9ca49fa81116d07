"""Calls a listener just before and after an optimizer's own step, with no other hook in between."""

import sys
from collections.abc import Callable
from functools import wraps
from types import FrameType, MethodType
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

_Call = tuple[tuple[Any, ...], dict[str, Any]]
_Hook = Callable[..., Any]


class Listener(Protocol):
    """The moments of one step, in order."""

    def on_entry(self) -> None:
        """The optimizer's own code is about to run."""

    def on_closure(self) -> None:
        """It is about to call its closure for the first time. Only if it was given one."""

    def on_gradients(self) -> None:
        """The gradients are there, and the update comes next."""

    def on_exit(self) -> None:
        """The optimizer's own code has returned."""

    def on_done(self, other_hooks_ran: bool) -> None:
        """The other hooks that follow its step have run too."""


class StepHooks:
    """Follows `optimizer.step` until `remove` is called."""

    def __init__(self, optimizer: Optimizer, listener: Listener) -> None:
        self._optimizer, self._listener = optimizer, listener
        self._frame: FrameType | None = None  # the call of `step` that is being followed
        self._is_on = True
        self._handles = []
        # The hooks read and write Python state, which torch.compile must not trace.
        enter, leave, done = (torch.compiler.disable(hook) for hook in (self._enter, self._leave, self._done))
        self._on_closure = torch.compiler.disable(listener.on_closure)
        self._on_gradients = torch.compiler.disable(listener.on_gradients)
        if getattr(type(optimizer).step, "hooked", False) and hasattr(optimizer, "_optimizer_step_pre_hooks"):
            self._handles.append(optimizer.register_step_pre_hook(enter))
            self._handles += [optimizer.register_step_post_hook(hook) for hook in (leave, done)]
        else:
            self._wrap_step(enter, leave, done)

    def remove(self) -> None:
        self._is_on = False
        for handle in self._handles:
            handle.remove()

    def _wrap_step(self, enter: _Hook, leave: _Hook, done: _Hook) -> None:
        """For wrappers such as Lookahead, which skip `Optimizer.__init__` and so run no hooks."""
        original = self._optimizer.step

        @wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            if self._is_on:
                args, kwargs = enter(self._optimizer, args, kwargs) or (args, kwargs)
            result = original(*args[1:], **kwargs)
            leave()
            done()
            return result

        # Schedulers expect a bound method.
        self._optimizer.step = MethodType(step, self._optimizer)  # type: ignore[method-assign]

    def _enter(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        # The hooks fire again where a subclass's `step` calls its parent's. Counting calls would go wrong
        # after a step that raised, so look for the outer call on the stack.
        caller = _calling_step()
        frame: FrameType | None = caller
        while self._frame and frame:
            if frame is self._frame:
                return None
            frame = frame.f_back
        self._frame = caller
        self._move(1, to_end=False)
        self._move(2, to_end=True)
        self._listener.on_entry()
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._followed(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._followed(args[1]), *args[2:]), kwargs
        self._listener.on_gradients()
        return None

    def _followed(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        calls = 0

        def followed(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            calls += 1
            if calls > 1:  # a line search calls it again
                return closure(*args, **kwargs)
            self._on_closure()
            loss = closure(*args, **kwargs)
            self._on_gradients()
            return loss

        return followed

    def _leave(self, *_: Any) -> None:
        if _calling_step() is self._frame:
            self._listener.on_exit()

    def _done(self, *_: Any) -> None:
        if _calling_step() is self._frame:
            self._frame = None
            self._move(0, to_end=True)
            hooks = self._handles[1].hooks_dict_ref() if self._handles else None
            self._listener.on_done(other_hooks_ran=len(hooks or ()) > 2)

    def _move(self, index: int, to_end: bool) -> None:
        """Make one of our hooks run first or last, even if others were registered after it."""
        if self._handles:
            handle: Any = self._handles[index]
            handle.hooks_dict_ref().move_to_end(handle.id, last=to_end)


def _calling_step() -> FrameType:
    """The frame of the function that called the hook which calls this."""
    frame: Any = sys._getframe(2)
    while "_dynamo" in frame.f_code.co_filename:  # `torch.compiler.disable` adds a frame
        frame = frame.f_back
    return frame
