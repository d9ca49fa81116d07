"""Several optimizers that look like one."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from wdd.errors import require
from wdd.optim.base import Closure, evaluate, params_of, step_after
from wdd.optim.options import Group
from wdd.optim.state_hooks import with_load_hooks, with_save_hooks


class Combined(Optimizer):
    """Optimizers over separate parameters, such as Muon beside AdamW, stepped and saved as one.

    `param_groups` holds the parts' own groups in order, so one scheduler or `GradScaler` serves them all.

    >>> import torch
    >>> layer = torch.nn.Linear(4, 2)
    >>> both = Combined([torch.optim.Muon([layer.weight], lr=0.02), torch.optim.AdamW([layer.bias])])
    >>> [group["lr"] for group in both.param_groups]
    [0.02, 0.001]
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        require(self.optimizers, "Combined needs at least one optimizer")
        owned = [set(params_of(part)) for part in self.optimizers]
        require(
            len(set().union(*owned)) == sum(map(len, owned)),
            "a parameter is in two of the optimizers, which would both move it",
        )
        first, *others = (part.defaults for part in self.optimizers)
        common = {key: value for key, value in first.items() if all(key in other for other in others)}
        self.__setstate__({"defaults": common})  # torch's `__init__` would make new groups

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return [group for part in self.optimizers for group in part.param_groups]

    @property
    def state(self) -> Mapping[Tensor, Any]:  # type: ignore[override]
        return _JoinedState(self.optimizers)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group to the last optimizer, so that it comes last in `param_groups`."""
        self.optimizers[-1].add_param_group(param_group)

    def step(self, closure: Closure | None = None) -> Any:
        loss = evaluate(closure)
        for part in self.optimizers:
            step_after(part, loss, closure)
        return loss

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for part in self.optimizers:
            part.zero_grad(*args, **kwargs)

    @with_save_hooks
    def state_dict(self) -> dict[str, Any]:
        """The layout of a single optimizer. What a part saves besides that is under `parts`."""
        joined: dict[str, Any] = {"state": {}, "param_groups": [], "parts": []}
        offset = 0
        for part in self.optimizers:
            packed = dict(part.state_dict())
            states = packed.pop("state", {})
            joined["state"] |= {offset + at: state for at, state in states.items() if isinstance(at, int)}
            for group in packed.pop("param_groups"):
                joined["param_groups"].append(group | {"params": [offset + at for at in group["params"]]})
            others = {name: state for name, state in states.items() if not isinstance(name, int)}
            joined["parts"].append(packed | {"state": others})
            offset += len(params_of(part))
        return joined

    @with_load_hooks
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved, states = list(state_dict["param_groups"]), state_dict["state"]
        expected = len(self.param_groups)
        require(len(saved) == expected, f"the state has {len(saved)} parameter groups, not {expected}")
        extras = state_dict.get("parts") or [{"state": {}}] * len(self.optimizers)
        for part, extra in zip(self.optimizers, extras, strict=True):
            groups = [saved.pop(0) for _ in part.param_groups]
            index = {name: at for at, name in enumerate(chain(*(group["params"] for group in groups)))}
            own = {at: states[name] for name, at in index.items() if name in states}
            groups = [group | {"params": [index[name] for name in group["params"]]} for group in groups]
            part.load_state_dict(extra | {"state": extra["state"] | own, "param_groups": groups})

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "defaults": self.defaults}


class _JoinedState(Mapping[Tensor, Any]):
    """The parts' states by parameter. It is a view, so a change to a parameter's state is the part's."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._states = [part.state for part in optimizers]

    def __getitem__(self, param: Tensor) -> Any:
        for states in self._states:
            if param in states:
                return states[param]
        raise KeyError(param)

    def __iter__(self) -> Iterator[Tensor]:
        return (key for key in chain(*self._states) if isinstance(key, Tensor))

    def __len__(self) -> int:
        return sum(1 for _ in self)
