import copy
import pickle

import pytest
import torch
from torch import nn
from torchrl.data import Categorical, Composite, Unbounded

from torchrl_ec import DistanceComparator, MLPComparator, ReachabilityNetwork

SPECS = Composite(
    pixels=Unbounded((3, 32, 32), dtype=torch.uint8), state=Unbounded(5), room=Categorical(9)
)


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        (["pixels"], {"encoder": "resnet18", "comparator": "mlp"}),
        (["pixels", "state", "room"], {}),
        (["pixels"], {"encoder": "mlp"}),
    ],
)
def test_save_and_load(keys, options, tmp_path):
    network = ReachabilityNetwork.from_spec(SPECS, keys, seed=3, **options)
    network.save(tmp_path / "new" / "network.pt")
    loaded = ReachabilityNetwork.load(tmp_path / "new" / "network.pt")
    inputs = [SPECS[key].rand([4]) for key in keys]
    assert loaded.embed(*inputs).equal(network.embed(*inputs))
    assert loaded.in_keys == keys
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["network.pt"]


def test_resnet18_has_the_usual_trunk():
    encoder = ReachabilityNetwork.from_spec(SPECS, ["pixels"], encoder="resnet18").encoder
    assert sum(p.numel() for p in encoder.layers.parameters()) == 11_176_512


def test_channels_first_and_last_embed_alike():
    first, last = (ReachabilityNetwork.from_spec(Unbounded(s)) for s in ((3, 30, 40), (30, 40, 3)))
    images = torch.rand(2, 3, 30, 40)
    torch.testing.assert_close(first.embed(images), last.embed(images.movedim(1, -1)))


@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-5), (True, 3e-2)])
def test_cached_queries_equal_the_full_comparator(bfloat16, tolerance):
    comparator = MLPComparator(16, 32, bfloat16=bfloat16)
    for _ in range(20):
        comparator(torch.randn(64, 16) + 1, 2 * torch.randn(64, 16))
    query, slots = torch.randn(3, 16), torch.randn(3, 7, 16)
    expected = comparator.eval()(query.unsqueeze(1), slots)
    fast = comparator.query(query, comparator.prepare(slots))
    torch.testing.assert_close(fast, expected, atol=tolerance, rtol=0)


def test_own_modules_load_into_a_network(tmp_path):
    saved, other = (ReachabilityNetwork(nn.Linear(2, 3), DistanceComparator()) for _ in "ab")
    saved.save(path := tmp_path / "network.pt")
    with pytest.raises(ValueError, match="into=network"):
        ReachabilityNetwork.load(path)
    ReachabilityNetwork.load(path, into=other)
    assert other.encoder.weight.equal(saved.encoder.weight)
    assert other.embed(torch.ones(1, 2, dtype=torch.uint8)).shape == (1, 3)


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    ReachabilityNetwork.from_spec(Unbounded(3), seed=1).save(path := tmp_path / "network.pt")
    network = ReachabilityNetwork.from_spec(Unbounded(4), seed=2)
    before = copy.deepcopy(network.state_dict())
    with pytest.raises(ValueError, match=r"(?s)does not fit.*encoder.first.weight.*\[128, 3\]"):
        ReachabilityNetwork.load(path, into=network)
    torch.testing.assert_close(network.state_dict(), before)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_foreign_damaged_and_newer_files_are_rejected(tmp_path):
    path = tmp_path / "network.pt"
    ReachabilityNetwork.from_spec(Unbounded(3)).save(path)
    whole, content = path.read_bytes(), torch.load(path)
    for data in (whole[:999], b"", b"text", pickle.dumps(Touch(tmp_path / "ran"), 2)):
        path.write_bytes(data)
        with pytest.raises(ValueError, match="not a saved network"):
            ReachabilityNetwork.load(path)
    assert not (tmp_path / "ran").exists()
    torch.save({**content, "format_version": 99}, path)
    with pytest.raises(ValueError, match="Upgrade"):
        ReachabilityNetwork.load(path)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    network = ReachabilityNetwork.from_spec(Unbounded(3))
    network.save(path := tmp_path / "network.pt")
    before = path.read_bytes()

    def fail(content, file):
        file.write(b"half")
        raise OSError("disk full")

    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(OSError, match="disk full"):
        network.save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_in_the_same_process_is_a_snapshot(duplicate):
    network = ReachabilityNetwork.from_spec(Unbounded(3))
    snapshot = duplicate(network)
    network.comparator.offset.grad = torch.tensor(1.0)
    torch.optim.SGD(network.parameters(), lr=1).step()
    snapshot.link.pull(snapshot)
    assert (snapshot.comparator.offset, network.comparator.offset) == (3, 2)


@pytest.mark.parametrize(("envs", "slots"), [(3, 9000), (130, 70)])
def test_large_distance_queries_equal_the_plain_comparator(envs, slots):
    comparator, query, stored = (
        DistanceComparator(),
        torch.randn(envs, 64),
        torch.randn(envs, slots, 64),
    )
    torch.testing.assert_close(comparator.query(query, stored), comparator(query[:, None], stored))


def test_a_file_with_a_corrupted_tensor_is_rejected(tmp_path):
    ReachabilityNetwork.from_spec(Unbounded(3)).save(path := tmp_path / "network.pt")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        ReachabilityNetwork.load(path)
