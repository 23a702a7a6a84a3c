"""Pictures of a run and of an agent's curiosity. They need the ``plots`` extra."""

from torchrl_ec._checks import require_module

require_module("matplotlib", "plots")

from torchrl_ec.plots.curves import coverage_map, learning_curves  # noqa: E402
from torchrl_ec.plots.episode import episode_video, reachability_plot  # noqa: E402

__all__ = ["coverage_map", "episode_video", "learning_curves", "reachability_plot"]
