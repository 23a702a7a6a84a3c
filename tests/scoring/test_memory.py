import random

import pytest
import torch
from helpers import create_fixed_network

from torchrl_ec import EpisodicMemory, Segment
from torchrl_ec.scoring.distance import DistanceRule


@pytest.mark.parametrize("seed", range(8))
def test_fifo_matches_one_list_per_env(seed):
    rng = random.Random(seed)
    shape, capacity = rng.choice([(), (3,), (2, 3)]), rng.randint(1, 9)
    memory = EpisodicMemory(capacity, shape, replacement="fifo")
    lists = [[] for _ in range(memory.batch_size.numel())]
    for _ in range(80):
        values, insert, clear = (
            torch.rand(*shape, 1),
            torch.rand(shape) < 0.7,
            torch.rand(shape) < 0.05,
        )
        memory.clear(clear.unsqueeze(-1))
        memory.insert(values, insert)
        stored, filled = (x.reshape(len(lists), -1) for x in memory.read())
        for row, kept in enumerate(lists):
            kept[:] = [] if clear.view(-1)[row] else kept
            kept[:] = (kept + values.view(-1, 1)[row].tolist() * int(insert.view(-1)[row]))[
                -capacity:
            ]
            assert sorted(stored[row][filled[row]].tolist()) == sorted(kept)
        assert memory.size.view(-1).tolist() == [len(kept) for kept in lists]


def get_replaced_slots(seed):
    memory, slots = EpisodicMemory(10, seed=seed), []
    for value in range(2010):
        memory.insert(torch.tensor([value]))
        slots.append(int(memory.read()[0].argmax()))
    return torch.tensor(slots[10:])


def test_random_replacement_is_seeded_and_uniform():
    slots = get_replaced_slots(0)
    assert slots.equal(get_replaced_slots(0)) and not slots.equal(get_replaced_slots(1))
    assert (slots.bincount() - 200).abs().max() < 50
    assert (slots[1:] == slots[:-1]).float().mean() == pytest.approx(0.1, abs=0.03)


def test_wrong_shapes_are_rejected():
    memory = EpisodicMemory(4, [2])
    with pytest.raises(ValueError, match="batch_size"):
        memory.insert(torch.zeros(3, 5))
    memory.insert(torch.zeros(2, 6))
    with pytest.raises(ValueError, match="mask must be a bool"):
        memory.insert(torch.zeros(2, 6), torch.ones(2))


def test_a_step_of_the_default_rule_compiles_once_into_one_graph():
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    network, rule = create_fixed_network(), DistanceRule(5, lifelong=True, seed=0)
    eager, compiled = (
        rule.open_memory(rule.create_state(network, [torch.zeros(3, 2)], True)) for _ in "ab"
    )

    def score_step(memory, frames, is_first, is_valid):
        segment = Segment((frames,), None, is_first, is_valid)
        return rule.score_segment(network, memory, segment, frames).bonus

    # With fullgraph=True, any read of a value by the host would raise.
    score_compiled = torch.compile(score_step, fullgraph=True, backend=record_graph)
    for time, frames in enumerate(torch.randn(30, 3, 1, 2)):
        flags = (
            torch.tensor([[time % n == 0] for n in (4, 9, 99)]),
            torch.ones(3, 1, dtype=torch.bool),
        )
        assert score_compiled(compiled, frames, *flags).equal(score_step(eager, frames, *flags))
    assert len(graphs) == 1


def test_it_compiles_into_one_graph():
    eager, compiled = (EpisodicMemory(3, [2], seed=0) for _ in "ab")

    def step(memory, values):
        memory.insert(values, values[:, 0] > 0)
        stored, filled = memory.read()
        return (stored[..., 0] * filled).sum(-1)

    whole = torch.compile(step, fullgraph=True, backend="aot_eager")
    for memory in (eager, compiled):
        memory.insert(torch.ones(2, 1))
    for values in torch.randn(12, 2, 1):
        torch.testing.assert_close(whole(compiled, values), step(eager, values))
