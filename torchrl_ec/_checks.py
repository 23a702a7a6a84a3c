"""Checks of user input. Each error names the cause and the cure."""

from __future__ import annotations

import importlib.util
import math
import numbers
from collections.abc import Collection


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, got {value!r}.")


def check_range(name: str, value: float, low: float = -math.inf, high: float = math.inf) -> None:
    if not (isinstance(value, numbers.Real) and math.isfinite(value) and low <= value <= high):
        raise ValueError(f"{name} must be a finite number in [{low}, {high}], got {value!r}.")


def check_count(name: str, value: int, low: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or value < low:
        raise ValueError(f"{name} must be an integer of at least {low}, got {value!r}.")


def require_module(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ImportError(
            f"This needs {module}, which is not installed. In a checkout of torchrl-ec, "
            f'run: pip install ".[{extra}]"'
        )
