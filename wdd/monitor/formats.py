"""The saved state of a monitor, and how that of earlier releases is read."""

from typing import Any

from wdd.errors import require

FORMAT = 2


def packed(steps: dict[str, Any] | None, meters: list[dict[str, Any]]) -> dict[str, Any]:
    """The tracker's and the meters' state in one dictionary, which JSON can hold."""
    return {"format": FORMAT, "steps": steps, "meters": meters}


def unpacked(state: dict[str, Any]) -> tuple[dict[str, Any] | None, list[dict[str, Any]]]:
    """The arguments that `packed` was given."""
    if "paces" in state:
        state = _from_format_1(state)
    require("format" in state and "meters" in state, "this is not the state of a wdd monitor")
    require(
        state["format"] <= FORMAT, "this monitor's state was saved by a newer wdd: upgrade wdd to load it"
    )
    return state["steps"], state["meters"]


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 is the state of one Lightning callback, with integers for keys."""
    optimizers = {
        str(position): {"pace": {name: pace[name] for name in ("steps", "epoch", "rates", "changed")}}
        for position, pace in state["paces"].items()
    }
    meter: dict[str, Any] = {"latest": state["latest"]}
    if "groups" in state:
        meter["saw_every_step"] = state["saw_every_step"]
        meter["groups"] = {
            f"{position}/{index}": _tally_from_format_1(history)
            for position, histories in state["groups"].items()
            for index, history in histories.items()
        }
    else:
        meter |= {
            name: {str(key): value for key, value in state[name].items()} for name in ("factors", "parts")
        }
    return packed({"optimizers": optimizers, "reported": state["reported"]}, [meter])


def _tally_from_format_1(history: dict[str, Any]) -> dict[str, Any]:
    weight_decay = history["strongest"][2]
    tally = {name: history[name] for name in ("kept", "steps", "removed", "highest_lr", "strongest")}
    return tally | {
        "at_highest_lr": (history["effective_at_highest_lr"], weight_decay),
        "was_decayed": bool(weight_decay or history["effective_at_highest_lr"]),
    }
