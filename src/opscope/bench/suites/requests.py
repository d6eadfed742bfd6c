"""Requests for the lookup suites: made up as FBGEMM's benchmarks do, or read from a file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opscope.model.errors import UsageError

_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


class Request(NamedTuple):
    """The indices of every bag of every table, and where each bag starts."""

    indices: Tensor
    offsets: Tensor


def random_indices(
    random: np.random.Generator, bags: int, bag_size: int, limit: int, dtype: torch.dtype
) -> Tensor:
    """Uniform below ``limit``, and sorted within each bag."""
    kind = np.int32 if dtype == torch.int32 else np.int64
    indices = random.integers(limit, size=(bags, bag_size), dtype=kind)
    indices.sort(axis=1)
    # A copy in torch's memory: numpy asks for huge pages, which would flatter every contender.
    return torch.from_numpy(indices.ravel()).clone()


def read_request(path: Path, batch_size: int, tables: Sequence[int] | None) -> Request:
    """The request that ``torch.save`` wrote, or the given tables of it. It runs no code."""
    indices, offsets = (tensor.long() for tensor in _load(path))
    bags = len(offsets) - 1
    if bags < 1 or offsets[0] != 0 or offsets[-1] != len(indices) or (offsets.diff() < 0).any():
        raise UsageError(
            f"The offsets in {path} must rise from 0 to the number of indices, {len(indices):,}."
        )
    if bags % batch_size:
        raise UsageError(
            f"{path} has {bags:,} bags, which is no whole number of tables at --batch-size "
            f"{batch_size}. Give the batch size that it was recorded with."
        )
    if tables is not None:
        if max(tables) >= bags // batch_size:
            raise UsageError(
                f"--tables names table {max(tables)}, but at --batch-size {batch_size} the "
                f"tables in {path} are 0 to {bags // batch_size - 1}."
            )
        parts = [offsets[t * batch_size : (t + 1) * batch_size + 1] for t in tables]
        indices = torch.cat([indices[int(part[0]) : int(part[-1])] for part in parts])
        offsets = torch.cat([offsets[:1], *(part.diff() for part in parts)]).cumsum(0)
    if not len(indices):
        raise UsageError(f"The chosen tables of {path} have no indices, so there is no work.")
    return Request(indices, offsets)


def _load(path: Path) -> list[Tensor]:
    expected = "Write it with torch.save((indices, offsets, lengths), path), of integer tensors."
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error
    # torch's own message advises turning weights_only off, and its type depends on the damage.
    except Exception as error:
        raise UsageError(
            f"{path} is damaged, or holds more than tensors, which weights_only loading "
            f"refuses. {expected}"
        ) from error
    tensors = list(content[:2]) if isinstance(content, tuple | list) else []
    if len(tensors) != 2 or not all(map(_is_integer_vector, tensors)):
        raise UsageError(f"{path} does not hold a request. {expected}")
    return tensors


def _is_integer_vector(value: object) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or not value.is_cpu:
        return False
    return value.dtype in _INTEGERS and value.dim() == 1
