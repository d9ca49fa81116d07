"""The `--model.*` flags, and building the network that they name."""

import inspect
import pkgutil
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from wdd.errors import InputError, require


@dataclass(frozen=True)
class ModelSettings:
    """The network, and how its training step is executed.

    Args:
        network: The import path of a module class or factory, such as torchvision.models.resnet34. It takes
            3-channel images, and is given `num_classes` if it accepts that.
        network_args: Its arguments, such as `stem: cifar` for wdd.resnet18.
        decay_biases_and_norms: Decay biases and normalisation weights too, as the paper does.
        compile: Run the network and the loss through torch.compile.
        cuda_graph: On a GPU, replay each pass as one CUDA graph. By default, networks made of torch's,
            torchvision's and wdd's layers are; true vouches for any other, and false keeps all eager.
    """

    network: str = "wdd.resnet18"
    network_args: dict[str, Any] = field(default_factory=dict)
    decay_biases_and_norms: bool = True
    compile: bool = False
    cuda_graph: bool | None = None


def build_network(settings: ModelSettings, num_classes: int) -> nn.Module:
    """The network, with weights from torch's global random state."""
    try:
        factory = _resolve(settings.network)
        parameters = inspect.signature(factory).parameters
        takes_classes = "num_classes" in parameters or settings.network.startswith("torchvision.")
        network = factory(**({"num_classes": num_classes} if takes_classes else {}) | settings.network_args)
    except (ImportError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"--model.network {settings.network} cannot be built: {error}") from None
    require(
        isinstance(network, nn.Module), f"--model.network {settings.network} does not give a torch.nn.Module"
    )
    return network


def _resolve(path: str) -> Any:
    found = pkgutil.resolve_name(path)
    # torchvision.models.alexnet names both a module and the function in it.
    return pkgutil.resolve_name(":".join(path.rsplit(".", 1))) if inspect.ismodule(found) else found


def logits_of(output: Any) -> Tensor:
    """The class scores in a network's output. Inception and GoogLeNet wrap theirs."""
    return getattr(output, "logits", output)
