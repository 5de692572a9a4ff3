"""One `.npz` file for any kernel or model."""

import json
import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from kerneljax.core.arrays import is_single, is_traced
from kerneljax.io.reader import NOTHING, Reader
from kerneljax.io.writer import Writer

FORMAT = 1
_HEADER = "kerneljax"


def save(path: str | os.PathLike[str], model: Any) -> None:
    """Write a kernel, model, fitted result or any pytree of them to exactly `path`.

    The file holds arrays and a description in JSON, and no code. An older file at `path` is
    replaced only once the new one is whole.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     kj.save(f"{folder}/kernel.npz", 2.0 * kj.RBF(kj.fixed([1, 3])))
    ...     kj.load(f"{folder}/kernel.npz")
    Scaled(kernel=RBF(lengthscale=fixed([1, 3])), scale=2)
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the path first and then the model, but got {path!r} first.")
    if is_traced(model):
        raise TypeError("save needs concrete values, so it cannot run under jit, grad or vmap.")
    writer = Writer()
    tree = writer.describe(model, is_held=False)
    header = {"format": FORMAT, "x64": not is_single(), "tree": tree}
    entries = {f"array_{i}": array for i, array in enumerate(writer.arrays)}
    entries[_HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    _write_whole(path, entries)


def _write_whole(path: str | os.PathLike[str], entries: dict[str, np.ndarray]) -> None:
    """Write a draft beside the file and rename it, so that a crash leaves any older file intact."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: there is no folder {target.parent}.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot save to {path}: it exists, and is not a file.")
    draft = target.with_name(f".{uuid.uuid4().hex}.npz")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            np.savez(file, **entries)  # pyright: ignore
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Read what `save` wrote. Nothing that the file names is imported or run.

    Args:
        like: supplies the code of custom classes, networks and functions; the values come from
            the file. It is the kernel or unfitted model that holds them, or an object like the
            saved one, and must match the file in types and shapes.

    >>> import tempfile
    >>> class Bump(kj.Module):
    ...     width: jax.Array
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     kj.save(f"{folder}/bump.npz", Bump(2.5))
    ...     kj.load(f"{folder}/bump.npz", like=Bump(1.0))
    Bump(width=2.5)
    """
    with open(path, "rb") as file:
        try:
            entries = _entries(file)
            header = json.loads(entries[_HEADER].tobytes())
            is_newer = header["format"] > FORMAT
        except MemoryError:
            raise
        except Exception as error:  # zipfile and NumPy raise a dozen kinds
            raise ValueError(
                f"{path} was not written by kj.save, or is damaged or cut short."
            ) from error
    if is_newer:
        raise ValueError(
            f"{path} has format {header['format']}, but this kerneljax reads up to format "
            f"{FORMAT}. Upgrade it."
        )
    try:
        reader = Reader(entries, was_single=not header["x64"])
        return reader.read(header["tree"], NOTHING if like is None else like)
    except KeyError as error:
        raise ValueError(
            f"{path} names {error}, which this kerneljax does not have. The file is damaged, or "
            "from a later release."
        ) from error


def _entries(file: BinaryIO) -> dict[str, np.ndarray]:
    entries = {}
    with zipfile.ZipFile(file) as archive:
        archive.getinfo(f"{_HEADER}.npy")  # a foreign archive fails here, before it is read
        for name in archive.namelist():
            with archive.open(name) as entry:
                array = np.lib.format.read_array(entry, allow_pickle=False)
                # The checksum is compared at an entry's end, which np.load may never reach.
                if entry.read(1):
                    raise ValueError(f"{name} is longer than its array.")
            entries[name.removesuffix(".npy")] = array
    return entries
