"""Each planted problem is reported with its remedy, and healthy runs raise no alarm."""

import pytest
import torch
from helpers import (
    WalkEnv,
    create_fixed_network,
    create_paper_transform,
    create_trajectory,
    create_walks,
)

from torchrl_ec import EpisodicCuriosityTransform, ReachabilityNetwork

pytestmark = pytest.mark.filterwarnings("ignore:The reachability network")
TIME = torch.arange(65.0).view(1, -1, 1).expand(32, -1, -1)


def diagnose(observe=None, batch_count=3, reward=0.0, **options):
    transform = EpisodicCuriosityTransform(**options)
    for _ in range(batch_count):
        transform(create_walks(observe).set(("next", "reward"), torch.full((32, 64, 1), reward)))
        transform.health()
    return transform.diagnose()


def get_remedies(diagnosis):
    return {finding.topic: finding.remedy for finding in diagnosis.problems}


@pytest.mark.parametrize(("batch_count", "state"), [(1, "warming up"), (4, "is learning")])
def test_a_healthy_run_has_no_problem(batch_count, state):
    diagnosis = diagnose(batch_count=batch_count, reward=-1.0)
    assert not diagnosis.problems and state in str(diagnosis) and "reward is -1" in str(diagnosis)


def test_a_clock_beside_the_state_is_reported_as_ignored():
    diagnosis = diagnose(lambda positions: torch.cat([positions, TIME], -1))
    assert not diagnosis.problems and "ignores 33% of the inputs" in str(diagnosis)


def test_a_clock_alone_is_a_problem():
    assert "in_keys" in get_remedies(diagnose(lambda positions: TIME))["control"]


def test_pure_noise_is_a_problem():
    assert "stack frames" in get_remedies(diagnose(torch.randn_like, 14))["network"]


@pytest.mark.parametrize(
    ("alpha", "remedy"), [(0.001, "Raise alpha"), (0.1, ""), (10, "Lower alpha")]
)
def test_a_scale_that_is_100_times_off_is_a_problem(alpha, remedy):
    remedies = get_remedies(diagnose(reward=-1.0, alpha=alpha))
    assert remedies == ({"scale": f"{remedy} to about 0.1, or set it to 'auto'."} if remedy else {})


def test_an_untrained_network_is_a_problem():
    network = ReachabilityNetwork.from_spec(WalkEnv().observation_spec)
    assert "ReachabilityTrainer" in get_remedies(diagnose(None, 9, network=network))["network"]


def test_a_memory_that_is_too_small_is_a_problem():
    batch = create_trajectory(torch.arange(500.0).unsqueeze(1))
    for transform in (
        create_paper_transform(capacity=8),
        EpisodicCuriosityTransform(create_fixed_network(), capacity=8),
    ):
        transform(batch)
        assert get_remedies(transform.diagnose()) == {"memory": "Raise capacity."}


def test_an_unused_transform_reports_that():
    assert "No step has been scored" in str(EpisodicCuriosityTransform().diagnose())
