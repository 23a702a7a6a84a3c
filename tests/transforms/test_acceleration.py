"""A step compiles into one graph, and never reads a tensor on the host."""

import copy
import pickle

import pytest
import torch
from helpers import WalkEnv, create_fixed_network
from torch.overrides import TorchFunctionMode

from torchrl_ec import EpisodicCuriosityTransform, Segment
from torchrl_ec.data.streams import StreamStates

BONUS_KEY = ("next", "intrinsic_reward")
OBSERVATIONS = [torch.zeros(5), torch.zeros(3, 60, 80, dtype=torch.uint8)]


def collect_bonuses(transform, step_count):
    env = WalkEnv([7, 30, 200, 11] * 4).append_transform(transform)
    torch.manual_seed(0)
    return env.rollout(step_count, break_when_any_done=False)[BONUS_KEY]


def test_a_step_compiles_once_and_follows_the_training():
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    eager, compiled = (EpisodicCuriosityTransform(warmup=0, alpha=1) for _ in "ab")
    bonus = collect_bonuses(compiled.compile(fullgraph=True, backend=record_graph), 160)
    assert len(graphs) == 1 and compiled.network.updates > 2 and bonus.any()
    torch.testing.assert_close(bonus, collect_bonuses(eager, 160), atol=1 / 16, rtol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_compiled_transform_can_be_copied(duplicate):
    transform = EpisodicCuriosityTransform(create_fixed_network()).compile(backend="eager")
    expected = collect_bonuses(transform.clone(), 12)
    assert collect_bonuses(duplicate(transform), 12).equal(expected)


def test_a_step_on_images_compiles_into_one_graph():
    torch.compiler.reset()
    eager, compiled = (
        create_step_function(OBSERVATIONS[1], "cpu", backend) for backend in (None, "eager")
    )
    rewards = [torch.stack([score_step() for _ in range(4)]) for score_step in (eager, compiled)]
    assert rewards[0].any()
    torch.testing.assert_close(*rewards)


def test_the_bonus_of_the_paper_rejects_compilation():
    with pytest.raises(ValueError, match="Only the default bonus"):
        EpisodicCuriosityTransform.paper(None).compile()


class SkipWeightValidation(TorchFunctionMode):
    """Reports that meta tensors hold no NaN, and have not changed."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        results = {torch.Tensor.__bool__: False, torch.Tensor.equal: True}
        if function in results and args[0].is_meta:
            return results[function]
        return function(*args, **(kwargs or {}))


def create_step_function(observation, device, backend=None):
    """Returns a function that scores, and records for training, one step of 4 envs."""
    description = {"shape": list(observation.shape), "dtype": str(observation.dtype)[6:]}
    transform, states = EpisodicCuriosityTransform(warmup=0, device=device), StreamStates()
    pipeline = (
        transform.compile(fullgraph=True, backend=backend) if backend else transform
    ).pipeline
    pipeline.build_scorer([description], {"shape": [2], "dtype": "float32"})
    generator = torch.Generator().manual_seed(0)
    mask, zeros = torch.ones(4, 1, dtype=torch.bool, device=device), torch.zeros(4, 1, 2).to(device)

    def score_step():
        frames = observation.new_empty(4, 1, *observation.shape, device=device)
        frames = frames.random_(256, generator=generator if device == "cpu" else None)
        segment = Segment((frames,), zeros, ~mask, mask, zeros[..., 0])
        bonus = pipeline.compute_bonus(segment, states, train=True).bonus
        return pipeline.mix_rewards(bonus, segment.rewards)[1]

    return score_step


@pytest.mark.parametrize("observation", OBSERVATIONS)
def test_a_step_between_training_rounds_reads_no_tensor(observation, monkeypatch):
    """A meta tensor has no data, so any read raises."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)  # It rejects "meta".
    score_step = create_step_function(observation, "meta")
    with SkipWeightValidation():
        score_step()
    assert all(score_step().is_meta for _ in range(50))


@pytest.mark.gpu
@pytest.mark.parametrize("observation", OBSERVATIONS)
def test_a_step_between_training_rounds_does_not_synchronise(observation):
    score_step = create_step_function(observation, "cuda")
    score_step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(score_step().is_cuda for _ in range(50))
    finally:
        torch.cuda.set_sync_debug_mode("default")
