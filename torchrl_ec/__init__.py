"""Episodic curiosity through reachability (arXiv 1810.02274), for TorchRL."""

from torchrl_ec.data.segment import Segment
from torchrl_ec.networks import (
    CNNEncoder,
    Comparator,
    DiscreteEncoder,
    DistanceComparator,
    JointEncoder,
    MLPComparator,
    MLPEncoder,
    ReachabilityNetwork,
    ResNet18Encoder,
)
from torchrl_ec.networks.architecture import create_encoder
from torchrl_ec.scoring.memory import EpisodicMemory
from torchrl_ec.scoring.scorer import Scorer, Scores
from torchrl_ec.scoring.similarity import SimilaritySettings
from torchrl_ec.training.loss import ReachabilityLoss
from torchrl_ec.training.trainer import ReachabilityTrainer
from torchrl_ec.transforms.curiosity import EpisodicCuriosityTransform
from torchrl_ec.transforms.diagnosis import Diagnosis, Finding
from torchrl_ec.transforms.hook import IntrinsicRewardHook
from torchrl_ec.transforms.intrinsic import IntrinsicRewardTransform

__all__ = [
    "CNNEncoder",
    "Comparator",
    "Diagnosis",
    "DiscreteEncoder",
    "DistanceComparator",
    "EpisodicCuriosityTransform",
    "EpisodicMemory",
    "Finding",
    "IntrinsicRewardHook",
    "IntrinsicRewardTransform",
    "JointEncoder",
    "MLPComparator",
    "MLPEncoder",
    "ReachabilityLoss",
    "ReachabilityNetwork",
    "ReachabilityTrainer",
    "ResNet18Encoder",
    "Scorer",
    "Scores",
    "Segment",
    "SimilaritySettings",
    "create_encoder",
]
