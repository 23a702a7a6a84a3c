"""Turns the metrics of a bonus into a report in words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

# A fixed scale is a problem if it differs from the automatic one by more than this factor.
_MAX_SCALE_RATIO = 20
_MAX_STRIDE = 32
# The warm-up normally ends long before the network has had this many updates.
_MAX_WARMUP_UPDATES, _MAX_UNTRAINED_FRAMES = 128, 16_384
_MIN_ACCURACY = 0.53


class Finding(NamedTuple):
    """One statement of a diagnosis.

    Attributes:
        topic: ``"network"``, ``"control"``, ``"scale"`` or ``"memory"``.
        text: what was measured.
        remedy: what to change, or an empty string if there is no problem.
    """

    topic: str
    text: str
    remedy: str = ""


class Diagnosis(tuple[Finding, ...]):
    """A tuple of findings, which prints as one line for each."""

    @property
    def problems(self) -> list[Finding]:
        """The findings that have a remedy."""
        return [finding for finding in self if finding.remedy]

    def __str__(self) -> str:
        lines = (
            f"{'PROBLEM' if x.remedy else 'OK'} ({x.topic}): {x.text} {x.remedy}" for x in self
        )
        return "\n".join(line.rstrip() for line in lines)


def diagnose_metrics(metrics: Mapping[str, float]) -> Diagnosis:
    """Diagnoses the result of ``health()``, or a row of a run's log."""
    if "bonus" not in metrics:
        remedy = "Step the env, or call the transform on a batch, in this process."
        return Diagnosis([Finding("network", "No step has been scored.", remedy)])
    checks = _check_network, _check_control, _check_scale, _check_memory
    return Diagnosis(finding for check in checks if (finding := check(metrics)))


def _check_network(metrics: Mapping[str, float]) -> Finding | None:
    if "ready" not in metrics:
        return None
    accuracy, updates = metrics.get("held_out_accuracy"), metrics["updates"]
    if not updates and metrics["scored_frames"] >= _MAX_UNTRAINED_FRAMES:
        return Finding(
            "network",
            "The network has never been trained.",
            "Pass no network, so that the transform trains its own, or call "
            "ReachabilityTrainer(network).update(batch). Episodes need at least 3 steps.",
        )
    is_at_chance = not metrics["ready"] or (accuracy is not None and accuracy < _MIN_ACCURACY)
    if is_at_chance and updates >= _MAX_WARMUP_UPDATES:
        return Finding(
            "network",
            "The network is at chance level: the observation does not indicate how far apart two "
            "steps are.",
            "Choose other in_keys, or stack frames.",
        )
    if not metrics["ready"]:
        return Finding("network", "The network is warming up, so the bonus is still 0.")
    if accuracy is None:
        return Finding("network", "The network is ready. The transform does not train it.")
    text = (
        f"The network is learning. Its accuracy on new frames is {accuracy:.2f}, and chance is 0.5."
    )
    return Finding("network", text)


def _check_control(metrics: Mapping[str, float]) -> Finding | None:
    if "controlled_inputs" not in metrics:
        return None
    if not metrics["controlled_inputs"]:
        return Finding(
            "control",
            "No input depends measurably on the actions, so the bonus may reward only noise.",
            "Choose in_keys that show the agent's state, and check that the actions vary.",
        )
    text = "The bonus depends on the actions."
    if filtered := metrics.get("filtered_inputs"):
        text += f" It ignores {filtered:.0%} of the inputs, which change regardless of them."
    return Finding("control", text)


def _check_scale(metrics: Mapping[str, float]) -> Finding:
    text = (
        f"The bonus has a mean magnitude of {metrics['bonus']:.2g} per step, and the task's mean "
        f"reward is {metrics.get('signed_task_reward', metrics['task_reward']):+.2g}."
    )
    if (suggested := metrics.get("suggested_scale")) is None:
        return Finding("scale", text)
    ratio = metrics["scale"] / suggested
    remedy = f"alpha to about {suggested:.1g}, or set it to 'auto'."
    if ratio > _MAX_SCALE_RATIO:
        return Finding("scale", f"{text} The bonus outweighs the task.", f"Lower {remedy}")
    if ratio < 1 / _MAX_SCALE_RATIO:
        return Finding("scale", f"{text} The bonus is too small to matter.", f"Raise {remedy}")
    return Finding("scale", text)


def _check_memory(metrics: Mapping[str, float]) -> Finding | None:
    if "memory_fill" not in metrics:
        return None
    if "memory_stride" not in metrics:
        if metrics["memory_fill"] > 0.99:
            return Finding("memory", "The memory is full, so it forgets states.", "Raise capacity.")
        return Finding("memory", f"The memory is {metrics['memory_fill']:.0%} full.")
    stride = metrics["memory_stride"]
    if stride == 1:
        return Finding("memory", "The memory holds every step of the current episodes.")
    text = f"The memory is full, so it keeps one in {stride:.0f} of the older steps."
    return Finding("memory", text, "Raise capacity." if stride > _MAX_STRIDE else "")
