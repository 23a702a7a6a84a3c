import pytest
import torch
from helpers import WalkEnv, create_paper_transform
from PIL import Image, ImageChops, ImageSequence

from torchrl_ec import EpisodicCuriosityTransform
from torchrl_ec.envs import make_env
from torchrl_ec.plots import episode_video, reachability_plot


@pytest.mark.parametrize("task", ["doom-dense", "MiniGrid-Empty-8x8-v0", "Pendulum-v1", None])
def test_any_rollout_can_be_drawn_and_the_transform_is_left_alone(task, tmp_path):
    env = make_env(task, 2) if task else WalkEnv([30, 30], agents=2)
    transform = EpisodicCuriosityTransform(warmup=0) if task else create_paper_transform()
    env = env.append_transform(transform)
    rollout = env.rollout(20)
    sizes = transform.memory.size.clone()
    episode_video(rollout, transform, tmp_path / "episode.gif", max_frames=4)
    reachability_plot(rollout, transform.network, tmp_path / "reachability.png")
    env.close()
    with Image.open(tmp_path / "episode.gif") as gif:
        frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(gif)]
    assert len(frames) == 4 and ImageChops.difference(frames[0], frames[-1]).getbbox()
    with Image.open(tmp_path / "reachability.png") as picture:
        assert len(picture.getcolors(2**24)) > 10
    assert torch.equal(transform.memory.size, sizes)
