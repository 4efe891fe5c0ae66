"""Atomic, versioned files of tensors and JSON. Loads without PyTorch, and never unpickles."""

from canter.storage.cells import as_cell, from_cell
from canter.storage.files import write_bytes
from canter.storage.formats import NewerFormatError
from canter.storage.json_files import load_json, save_json
from canter.storage.tensor_files import load, save
from canter.storage.trees import check_storable

__all__ = [
    "NewerFormatError",
    "as_cell",
    "check_storable",
    "from_cell",
    "load",
    "load_json",
    "save",
    "save_json",
    "write_bytes",
]
