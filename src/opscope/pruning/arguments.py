"""The checks that need no tensor's values: devices, dtypes and shapes."""

import torch
from torch import Tensor

from opscope.model.errors import UsageError

_INTEGERS = (torch.int32, torch.int64)


def check_devices(**tensors: Tensor) -> None:
    """Raise unless all are on one device."""
    if len({tensor.device for tensor in tensors.values()}) > 1:
        places = ", ".join(f"{name} on {tensor.device}" for name, tensor in tensors.items())
        raise UsageError(f"The tensors are on different devices: {places}. Move them to one.")


def check_arguments(
    indices: Tensor, offsets: Tensor, table: Tensor, table_offsets: Tensor, table_name: str
) -> None:
    """Raise unless these can be a request and the tables that it is for."""
    offsets_name = f"{table_name}_offsets"
    device = indices.device
    if not device == offsets.device == table.device == table_offsets.device:
        tables = {table_name: table, offsets_name: table_offsets}
        check_devices(indices=indices, offsets=offsets, **tables)
    for name, tensor in (("indices", indices), (table_name, table)):
        if tensor.dtype not in _INTEGERS:
            raise UsageError(f"{name} has dtype {tensor.dtype}. It must be int32 or int64.")
    _check_same_dtype("offsets", offsets, indices)
    if table_offsets.dtype != torch.int64:
        raise UsageError(f"{offsets_name} has dtype {table_offsets.dtype}. It must be int64.")
    _check_flat("indices", indices)
    _check_flat("offsets", offsets)
    _check_flat(offsets_name, table_offsets)
    if table_name != "hash_table":
        _check_flat(table_name, table)
    elif table.dim() != 2 or table.shape[1] != 2 or table.layout != torch.strided:
        raise UsageError(
            f"hash_table has shape {list(table.shape)}. It must be a dense tensor of shape "
            "[slots, 2], with a key and a value in each row."
        )
    tables_count, bags = table_offsets.numel() - 1, offsets.numel() - 1
    if tables_count < 1:
        raise UsageError(f"{offsets_name} describes no table. It needs T + 1 entries for T tables.")
    if bags < 1 or bags % tables_count:
        raise UsageError(
            f"offsets has {bags + 1} entries, but {tables_count} tables of B bags need "
            f"{tables_count} * B + 1, with B at least 1. Is the final offset missing?"
        )


def check_insertion(indices: Tensor, dense_indices: Tensor, hash_table: Tensor) -> None:
    """Raise unless each key has one value, and each slot has memory of its own."""
    check_devices(indices=indices, dense_indices=dense_indices)
    _check_same_dtype("dense_indices", dense_indices, indices)
    _check_flat("dense_indices", dense_indices)
    if dense_indices.shape != indices.shape:
        raise UsageError(
            f"dense_indices has {dense_indices.numel()} entries but indices has "
            f"{indices.numel()}. Give one value for each key."
        )
    if len(hash_table) > 1 and 0 in hash_table.stride():
        raise UsageError("hash_table is expanded, so its slots share memory. Clone it first.")


def _check_same_dtype(name: str, tensor: Tensor, indices: Tensor) -> None:
    if tensor.dtype != indices.dtype:
        raise UsageError(
            f"{name} has dtype {tensor.dtype} but indices has {indices.dtype}. "
            f"Convert it with {name}.to(indices.dtype)."
        )


def _check_flat(name: str, tensor: Tensor) -> None:
    if tensor.dim() != 1 or tensor.layout != torch.strided:
        raise UsageError(
            f"{name} has shape {list(tensor.shape)}. It must be a dense tensor of one dimension."
        )
