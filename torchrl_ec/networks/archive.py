"""Writes and reads versioned files of tensors."""

from __future__ import annotations

import contextlib
import os
import pickle
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

FORMAT_VERSION = 5
_LOAD_ERRORS = (
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    RuntimeError,
    EOFError,
    LookupError,
    OSError,
)


def check_format_version(version: int, source: object) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(f"{source} has the newer format {version}. Upgrade torchrl-ec.")


@contextlib.contextmanager
def open_replacement(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file that atomically replaces ``path`` if the block succeeds."""
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as directory:
        with open(Path(directory) / path.name, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


def save_archive(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_replacement(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **content}, file)


def load_archive(path: str | os.PathLike[str], key: str, kind: str, writer: str) -> dict[str, Any]:
    """Reads a file that must have the entry ``key`` on to the CPU, without running code from it."""
    with open(Path(path).expanduser(), "rb") as file:
        try:
            # torch.load does not verify the checksums of the archive.
            if member := zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile(f"The checksum of {member} does not match.")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
            version, _ = content["format_version"], content[key]
        except _LOAD_ERRORS as error:
            raise ValueError(
                f"{path} is damaged or not a saved {kind}. Pass a file written by {writer}."
            ) from error
    check_format_version(version, path)
    return content
