import pytest
import torch
from torchrl.data import Categorical, MultiCategorical, Unbounded

from torchrl_ec import CNNEncoder, ReachabilityNetwork, create_encoder


@pytest.mark.parametrize("shape", [(7, 7), (12, 19), (30, 40), (57, 85), (120, 160)])
def test_every_corner_pixel_affects_the_embedding(shape):
    images = torch.rand(3, *shape).repeat(5, 1, 1, 1)
    for index, (row, column) in enumerate([(0, 0), (0, -1), (-1, 0), (-1, -1)], 1):
        images[index, :, row, column] += 5
    embeddings = create_encoder([Unbounded((3, *shape))]).eval()(images)
    assert (embeddings[1:] - embeddings[0]).norm(dim=-1).min() > 1e-5


def test_each_categorical_column_has_its_own_table_size():
    spec = MultiCategorical([50, 2, 3])
    encoder, values = create_encoder([spec]), spec.enumerate()
    assert encoder.table.numel() == 55 * 32
    assert len(encoder(values).unique(dim=0)) == len(values) == 300


@pytest.mark.parametrize("start", [-3, 0, 2])
def test_categories_may_start_anywhere(start):
    assert len(create_encoder([Categorical(16)])(torch.arange(16) + start).unique(dim=0)) == 16


def test_a_uint16_image_is_embedded_by_its_values():
    images = torch.randint(60_000, (3, 16, 16))
    network = ReachabilityNetwork.from_spec(Unbounded((16, 16), dtype=torch.uint16))
    assert network.embed(images.to(torch.uint16)).equal(network.embed(images.float()))


@pytest.mark.parametrize("seed", range(6))
def test_an_image_is_shrunk_to_the_means_of_its_blocks(seed):
    generator = torch.Generator().manual_seed(seed)
    height, width = torch.randint(56, 200, (2,), generator=generator).tolist()
    images = torch.randint(256, (2, 3, height, width), generator=generator, dtype=torch.uint8)
    size = min(height, width) // 28
    expected = torch.nn.functional.avg_pool2d(images.float(), size, ceil_mode=True)
    for x in (images, images.movedim(1, 3).contiguous()):
        encoder = CNNEncoder(x.shape[1:])
        assert encoder.compress(x)[0].equal(expected.round().byte())
        torch.testing.assert_close(encoder.compress(x / 255)[0], expected / 255)
