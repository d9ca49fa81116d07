"""Building the network that `--model.network` names."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import torchvision
from torch import nn

from wdd.errors import InputError, require


def build_network(
    factory: str | Callable[..., Any], arguments: dict[str, Any], offered: dict[str, Any]
) -> nn.Module:
    """The network, with weights from torch's global random state.

    Args:
        factory: A module class or a function that returns a module, or its import path.
        arguments: The user's.
        offered: Those that follow from the data, such as `num_classes`. Given only if `factory` takes them.
    """
    name = factory if isinstance(factory, str) else factory.__qualname__
    try:
        make = find_factory(factory) if isinstance(factory, str) else factory
        taken = set(inspect.signature(make).parameters)
        # torchvision refuses other classes than those of the weights it loads, so there the head is replaced.
        needs_new_head = name.startswith("torchvision.") and arguments.get("weights") is not None
        if name.startswith(("torchvision.", "timm.")) and not needs_new_head:
            taken.add("num_classes")  # through **kwargs
        network = make(**{key: value for key, value in offered.items() if key in taken} | arguments)
    except (ImportError, AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"--model.network {name} cannot be built: {error}") from None
    require(isinstance(network, nn.Module), f"--model.network {name} does not give a torch.nn.Module")
    if needs_new_head and "num_classes" in offered:
        _replace_head(network, offered["num_classes"])
    return network


def find_factory(path: str) -> Any:
    found = pkgutil.resolve_name(path)
    # torchvision.models.alexnet names both a module and the function in it.
    return pkgutil.resolve_name(":".join(path.rsplit(".", 1))) if inspect.ismodule(found) else found


def expected_normalisation(path: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The pixels' `mean` and `std` that a pretrained network of torchvision's or timm's expects."""
    try:
        if path.startswith("torchvision.") and arguments.get("weights"):
            choices = torchvision.models.get_model_weights(find_factory(path))
            expected = choices.verify(arguments["weights"]).transforms()
        elif path.startswith("timm.") and arguments.get("pretrained"):
            expected = pkgutil.resolve_name("timm.get_pretrained_cfg")(arguments["model_name"])
        else:
            return {}
        return {"mean": list(expected.mean), "std": list(expected.std)}
    except (ImportError, AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        return {}  # building the network says what is wrong


def is_shipped(path: object) -> bool:
    """Whether this names one of wdd's networks or torchvision's classifiers, and so runs no other code."""
    classifiers = torchvision.models.list_models(torchvision.models)
    return path in ["wdd.resnet18", "wdd.gpt", *(f"torchvision.models.{name}" for name in classifiers)]


def _replace_head(network: nn.Module, num_classes: int) -> None:
    """Give the last linear layer fresh weights, with an output for each class."""
    linears = [(name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    for name, head in linears[-1:]:
        if head.out_features != num_classes:
            network.set_submodule(name, nn.Linear(head.in_features, num_classes))
