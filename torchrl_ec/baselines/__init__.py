"""Other bonuses, with the same keys and reward mixing as the curiosity transform."""

from torchrl_ec.baselines.e3b import E3BBonus
from torchrl_ec.baselines.etd import ETDBonus
from torchrl_ec.baselines.icm import ICMLoss, ICMNetwork, ICMTransform
from torchrl_ec.baselines.simple import GridOracle, RNDBonus, SurvivalBonus

__all__ = [
    "E3BBonus",
    "ETDBonus",
    "GridOracle",
    "ICMLoss",
    "ICMNetwork",
    "ICMTransform",
    "RNDBonus",
    "SurvivalBonus",
]
