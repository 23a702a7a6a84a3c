"""Exclusive ownership of a run directory."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from torchrl_ec.runs.files import RunError

OUTPUT_NAMES = (
    *("config.json", "log.csv", "summary.json", "coverage.json", "curve.png"),
    *("policy.pt", "network.pt", "episode.pt", "checkpoints", "logs"),
)
_LOCK_NAME = ".torchrl_ec.lock"


def validate_absent(run_directory: Path, names: Iterable[str], hint: str) -> None:
    if existing := [name for name in names if os.path.lexists(run_directory / name)]:
        raise RunError(f"The run would overwrite {', '.join(existing)} in {run_directory}. {hint}")


def _create_default_directory(name: str) -> Path:
    name = re.sub(r"[/\\:]", "-", name)
    Path("runs").mkdir(exist_ok=True)
    for index in itertools.count():
        path = Path("runs", f"{name}.{index}" if index else name)
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


@contextlib.contextmanager
def claim_directory(path: Path | None, default_name: str, *, resume: bool) -> Iterator[Path]:
    """Locks a run directory. The operating system releases the lock if the process is killed.

    A directory that is created here and stays empty is removed on exit.

    Args:
        path: the directory. With None, a new one is created under ``runs/``.
        default_name: the name of that new directory. A suffix makes it unique.
        resume: whether ``path`` may contain a run's output files.
    """
    is_new = path is None or not path.exists()
    with contextlib.ExitStack() as stack:
        try:
            path = path or _create_default_directory(default_name)
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path / _LOCK_NAME, timeout=0))
        except filelock.Timeout as error:
            raise RunError(
                f"Another run is using {path}. Wait until it ends, or choose another --out."
            ) from error
        except OSError as error:
            raise RunError(f"--out must be a writable directory: {error}") from error
        if not resume:
            if (path / "config.json").exists():
                raise RunError(
                    f"{path} holds a run already. Add --resume, or choose another --out."
                )
            validate_absent(path, OUTPUT_NAMES, "Move them, or choose another --out.")
        try:
            yield path
        finally:
            if is_new and path.is_dir() and set(os.listdir(path)) <= {_LOCK_NAME}:
                with contextlib.suppress(OSError):
                    (path / _LOCK_NAME).unlink(missing_ok=True)
                    path.rmdir()
