"""Inner products over many tensors at once, in float64 and with no wait for the device."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from wdd.monitor.shards import Layout, laid_out_like, layout_of, local_part, sum_over_ranks

Pair = tuple[Tensor, Tensor | None]


def inner_products(pairs: Iterable[Pair], device: torch.device) -> Tensor:
    """‖a‖², a·b and ‖b‖², each summed over pairs (a, b) of one shape. b may be sparse, or None for zeros.

    They are taken in float64, so that ‖b + Λa‖ can be had from them where b is close to −Λa. With sharded
    tensors, every rank must make the same call.

    >>> inner_products([(torch.ones(3), torch.full((3,), 2.0)), (torch.ones(1), None)], torch.device("cpu"))
    tensor([ 4.,  6., 12.], dtype=torch.float64)
    """
    with torch.no_grad():
        return sharded_products(
            ((layout_of(a), (local_part(a), b if b is None else laid_out_like(a, b))) for a, b in pairs),
            device,
        )


def sharded_products(pairs: Iterable[tuple[Layout, Pair]], device: torch.device) -> Tensor:
    """`inner_products` of this rank's parts of tensors with these layouts, added up over the ranks."""
    by_layout: dict[Layout, list[Pair]] = {None: []}
    for layout, pair in pairs:
        by_layout.setdefault(layout, []).append(pair)
    total = _local_products(by_layout.pop(None), device)
    for layout, local in by_layout.items():
        total += sum_over_ranks(_local_products(local, device), layout)
    return total


def _local_products(pairs: list[Pair], device: torch.device) -> Tensor:
    dtype = torch.float32 if device.type == "mps" else torch.float64
    # A block stays in a CPU's cache, and spares a GPU many small launches.
    size = 2**16 if device.type == "cpu" else 2**22
    total = torch.zeros(3, dtype=dtype, device=device)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        for block in _blocks((flat for pair in pairs for flat in _flat_pairs(*pair)), size):
            a, b = (_joined(pieces, device, dtype) for pieces in zip(*block, strict=True))
            total += torch.stack([a @ a, a @ b, b @ b])
    return total


def _flat_pairs(a: Tensor, b: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
    if b is not None and b.is_sparse:
        b = b.coalesce()
        touched = tuple(b.indices())
        yield from _flat_pairs(a.index_put(touched, a.new_zeros(())), None)
        a, b = a[touched], b.values()
    if b is None:
        b = a.new_zeros(()).expand_as(a)
    if a.is_complex():
        a, b = torch.view_as_real(a.resolve_conj()), torch.view_as_real(b.resolve_conj())
    if a.ndim == 4 and not a.is_contiguous():  # channels-last needs no copy in this order
        a, b = a.permute(0, 2, 3, 1), b.permute(0, 2, 3, 1)
    yield a.flatten(), b.flatten()


def _blocks(pairs: Iterable[tuple[Tensor, Tensor]], size: int) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Cut long pairs and gather short ones, into blocks of under twice `size` elements."""
    block, filled = [], 0
    for a, b in pairs:
        for piece in zip(a.split(size), b.split(size), strict=True) if a.numel() > size else [(a, b)]:
            block.append(piece)
            filled += piece[0].numel()
            if filled >= size:
                yield block
                block, filled = [], 0
    if block:
        yield block


def _joined(pieces: tuple[Tensor, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    if len(pieces) == 1:
        return pieces[0].to(device, dtype)
    return torch.cat([piece if piece.device == device else piece.to(device) for piece in pieces]).to(dtype)
