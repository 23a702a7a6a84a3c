"""Files of every stored format open whole."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from helpers import create_trajectory
from torchrl.data import MultiCategorical, Unbounded

from torchrl_ec import EpisodicCuriosityTransform, ReachabilityNetwork, ReachabilityTrainer, runs
from torchrl_ec.baselines import RNDBonus

DATA = Path(__file__).parents[1] / "data"
FORMAT_1 = DATA / "format_1"


def test_files_of_format_1_open_whole():
    expected = json.loads((FORMAT_1 / "expected.json").read_bytes())
    restored = EpisodicCuriosityTransform()
    restored.load_state_dict(torch.load(FORMAT_1 / "transform.pt", weights_only=True))
    pair = torch.tensor(expected["pair"])
    for name, network in [
        ("network", ReachabilityNetwork.load(FORMAT_1 / "network.pt")),
        ("transform", restored.network),
    ]:
        assert network(*pair).item() == pytest.approx(expected[name], abs=1e-4)
    assert runs.read_log(FORMAT_1)[-1]["frames"] == 2048
    assert runs.read_json(FORMAT_1 / "summary.json")["frames"] == 2048


def test_an_image_network_of_format_1_sees_the_whole_frame():
    path = FORMAT_1 / "image_network.pt"
    pair = (torch.arange(288).view(2, 1, 1, 12, 12) * 7 % 256).byte()
    loaded, filled = ReachabilityNetwork.load(path), ReachabilityNetwork.load(path)
    filled.encoder.kept_pixels = torch.zeros(12, 12, dtype=torch.uint8)
    filled.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    for network in (loaded, filled):
        assert network(*pair).item() == pytest.approx(2.45458, abs=1e-4)


def test_a_network_of_format_2_keeps_its_masked_pixels():
    network = ReachabilityNetwork.load(FORMAT_1.with_name("format_2") / "image_network.pt")
    pair = (torch.arange(288).view(2, 1, 1, 12, 12) * 7 % 256).byte()
    pair[0, ..., 6:, 6:] = 255
    assert network(*pair).item() == pytest.approx(2.4708, abs=1e-4)


def load_fixture(version, name):
    return torch.load(DATA / f"format_{version}" / f"{name}.pt", weights_only=True)


def test_a_saved_classifier_keeps_the_insertion_bonus():
    network = ReachabilityNetwork.load(FORMAT_1.with_name("format_2") / "image_network.pt")
    batch = create_trajectory(
        torch.randint(256, (20, 1, 12, 12), dtype=torch.uint8)[torch.arange(40) % 20], "pixels"
    )
    options = {"rule": "insertion", "beta": 1, "aggregation": "max", "novelty_threshold": 0.8}
    expected = EpisodicCuriosityTransform.paper(network, alpha=0.01, **options).score(
        batch, details=True
    )
    actual = EpisodicCuriosityTransform(network, warmup=0).score(batch, details=True)
    assert (actual["next"] == expected["next"]).all()


def test_a_state_restores_its_scale_unless_one_is_given():
    automatic, explicit = EpisodicCuriosityTransform(), EpisodicCuriosityTransform(alpha=0.01)
    for transform in (automatic, explicit):
        transform.load_state_dict(load_fixture(1, "transform"))
    assert (automatic.alpha, explicit.alpha) == (0.003, 0.01)
    restored = EpisodicCuriosityTransform()
    restored.load_state_dict(automatic.state_dict())
    assert restored.alpha == 0.003


@pytest.mark.parametrize(
    ("version", "name"),
    [*itertools.product((2, 3), ("lifelong", "rnd")), (4, "vector"), (4, "image"), (5, "image")],
)
def test_a_transform_gives_its_saved_bonuses_and_continues_training(version, name):
    fixture = load_fixture(version, name)
    transform = EpisodicCuriosityTransform() if name != "rnd" else RNDBonus()
    transform.load_state_dict(fixture["state"])
    bonus = transform.score(create_trajectory(fixture["frames"]))["next", "intrinsic_reward"]
    expected = fixture["bonus"]
    if (version, name) == (2, "rnd"):  # That release used the square root of the error.
        expected = expected.square() / transform.alpha
    assert expected.any()
    torch.testing.assert_close(bonus, expected, rtol=1e-3, atol=0)
    step = transform.scorer.optimizer.state_dict()["state"][0]["step"].clone()
    transform(create_trajectory(fixture["frames"].repeat(200, *[1] * (fixture["frames"].ndim - 1))))
    assert transform.scorer.optimizer.state_dict()["state"][0]["step"] > step > 0


@pytest.mark.parametrize(
    ("name", "spec"),
    [("unpadded_trainer", Unbounded((1, 13, 13))), ("table_trainer", MultiCategorical([9, 2]))],
)
def test_a_trainer_of_format_2_loads_into_a_new_network(name, spec):
    fixture, network = load_fixture(2, name), ReachabilityNetwork.from_spec(spec)
    trainer = ReachabilityTrainer(network, warmup=0)
    trainer.load_state_dict(fixture["state"])
    torch.testing.assert_close(network.embed(fixture["frames"]), fixture["embeddings"])
    updates = int(network.updates)
    trainer.update(create_trajectory(fixture["frames"].repeat(30, *[1] * len(spec.shape))))
    assert network.updates > updates
