"""The reachability network and its parts."""

from torchrl_ec.networks.comparators import Comparator, DistanceComparator, MLPComparator
from torchrl_ec.networks.encoders import (
    CNNEncoder,
    DiscreteEncoder,
    JointEncoder,
    MLPEncoder,
    ResNet18Encoder,
)
from torchrl_ec.networks.network import ReachabilityNetwork

__all__ = [
    "CNNEncoder",
    "Comparator",
    "DiscreteEncoder",
    "DistanceComparator",
    "JointEncoder",
    "MLPComparator",
    "MLPEncoder",
    "ReachabilityNetwork",
    "ResNet18Encoder",
]
