"""Reads and atomically writes the files of a run directory."""

from __future__ import annotations

import csv
import io
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_ec.networks.archive import open_replacement

FORMAT_VERSION = 2
PathLike = str | os.PathLike[str]


class RunError(ValueError):
    """An invalid setting or run directory. The message names the cause and the cure."""


def write_text(path: Path, text: str) -> None:
    with open_replacement(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: dict[str, Any]) -> None:
    versioned = {"format_version": FORMAT_VERSION, **content}
    write_text(path, json.dumps(versioned, indent=2, default=str) + "\n")


def write_tensors(path: Path, content: dict[str, Any]) -> None:
    with open_replacement(path) as file:
        torch.save(content, file)


def write_log(run_directory: Path, rows: list[dict[str, float]]) -> None:
    table = io.StringIO()
    columns = dict.fromkeys(["frames", *(name for row in rows for name in row)])
    writer = csv.DictWriter(table, list(columns))
    writer.writeheader()
    writer.writerows(rows)
    write_text(run_directory / "log.csv", table.getvalue())


def remove_format_version(path: PathLike, content: Any) -> dict[str, Any]:
    """Validates the ``format_version`` of what was read from ``path``, and returns the rest."""
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise RunError(f"{path} has no format_version. Use a file written by examples/ppo.py.")
    if content.pop("format_version") > FORMAT_VERSION:
        raise RunError(f"{path} has a newer format. Upgrade torchrl-ec.")
    return content


def parse_json(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"There is no {path}. Name the --out of a run of examples/ppo.py.")
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise RunError(f"{path} is not valid JSON: {error}. Correct or restore it.") from error


def read_json(path: PathLike) -> dict[str, Any]:
    """Reads ``config.json`` or ``summary.json``."""
    return remove_format_version(path, parse_json(Path(path)))


def read_log(run_directory: PathLike) -> list[dict[str, float]]:
    """Reads ``log.csv``. Each row omits its empty cells, and blank rows are skipped."""
    path = Path(run_directory, "log.csv")
    hint = "Save it as UTF-8, with a header row, commas as separators and decimal points."
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, skipinitialspace=True, strict=True)
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise RunError(f"Cannot read {path}: {error}. {hint}") from error
    lines = [(line_number, cells) for line_number, cells in lines if any(cells)]
    if not lines:
        return []
    columns = [name.lower().replace(" ", "_") for name in lines[0][1]]
    names = [name for name in columns if name]
    if "frames" not in names or len(set(names)) < len(names):
        raise RunError(
            f"The header of {path} needs a 'frames' column and unique names, got {columns}. {hint}"
        )
    rows = []
    for line_number, cells in lines[1:]:
        try:
            rows.append(_parse_row(columns, cells))
        except ValueError as error:
            raise RunError(f"{path}, line {line_number}: {error}. {hint}") from error
    return rows


def _parse_row(columns: list[str], cells: list[str]) -> dict[str, float]:
    if any(cells[len(columns) :]):
        raise ValueError(f"expected {len(columns)} values, got {len(cells)}")
    row = {name: cell for name, cell in zip(columns, cells, strict=False) if name and cell}
    # "1.024" may have a thousands separator, so it is rejected instead of being read as 1.024.
    if not re.fullmatch(r"\d+(\.0{1,2})?", row.get("frames", "")):
        raise ValueError(f"'frames' must be an integer, got {row.get('frames', '')!r}")
    return {name: float(cell) for name, cell in row.items()}


def write_episode(run_directory: Path, episode: TensorDictBase) -> None:
    write_tensors(run_directory / "episode.pt", episode.cpu().clone().to_dict())


def read_episode(run_directory: PathLike) -> TensorDictBase:
    content = torch.load(Path(run_directory, "episode.pt"), "cpu", weights_only=True)
    return TensorDict(content, batch_size=len(content["done"]))
