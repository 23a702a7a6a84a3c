"""Plots of the network's outputs on one episode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from tqdm import tqdm

from torchrl_ec._torch import use_mode
from torchrl_ec.data.batch import Trajectories
from torchrl_ec.data.keys import find_observation_keys, get_sibling_key
from torchrl_ec.data.streams import StreamStates
from torchrl_ec.networks import ReachabilityNetwork
from torchrl_ec.networks.architecture import is_image
from torchrl_ec.networks.encoders import find_height_dim
from torchrl_ec.plots.curves import PathLike
from torchrl_ec.training.frame_buffer import extract_episodes
from torchrl_ec.transforms.curiosity import EpisodicCuriosityTransform

_MAX_STEPS = 2000


def _embed_first_episode(
    rollout: TensorDictBase, network: ReachabilityNetwork, keys: list[NestedKey]
) -> tuple[int, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The time dimension, and the first episode's frames, embeddings and pair probabilities."""
    trajectories = Trajectories(rollout, find_observation_keys(rollout, keys), StreamStates())
    episodes = extract_episodes(trajectories.segment)
    length = min(_MAX_STEPS, int(episodes.lengths[0]), rollout.shape[trajectories.time_dim])
    frames = [x[episodes.rows[:length]] for x in episodes.observations]
    with torch.no_grad(), use_mode(network, training=False):
        embeddings = network.embed_in_chunks(*frames)
        slots = network.prepare(embeddings).unsqueeze(0)
        near = torch.cat([network.query(row, slots) for row in embeddings.split(1)]).sigmoid()
    return trajectories.time_dim, frames[0].cpu(), embeddings.float().cpu(), near.float().cpu()


def reachability_plot(
    rollout: TensorDictBase,
    network: ReachabilityNetwork,
    path: PathLike,
    *,
    in_keys: list[NestedKey] | None = None,
) -> None:
    """Plots predicted reachability against the true number of steps apart.

    It uses the first episode of the first env in ``rollout``, up to 2,000 steps.
    """
    near = _embed_first_episode(rollout, network, in_keys or network.in_keys)[-1]
    gaps = range(min(len(near), 61))
    low, middle, high = np.array([np.quantile(near.diagonal(d), [0.1, 0.5, 0.9]) for d in gaps]).T
    figure = Figure((4.6, 3), layout="constrained")
    panel = figure.subplots()
    panel.fill_between(gaps, low, high, alpha=0.25, label="10th to 90th percentile")
    panel.plot(gaps, middle, label="median")
    panel.set(xlabel="steps apart", ylabel="predicted reachability", ylim=(0, 1))
    panel.legend(frameon=False)
    figure.savefig(path, dpi=90)


def _to_images(frames: torch.Tensor) -> np.ndarray:
    """Images as RGB or grey, and anything else as a strip of its features, all in [0, 1]."""
    shape, x = frames.shape[1:], frames.float()
    if is_image(shape, frames.dtype):
        height = 1 + find_height_dim(shape)
        x = x.movedim((height, height + 1), (1, 2))
        x = x.reshape(*x.shape[:3], -1)
        x = x[..., -3:] if x.shape[-1] % 3 == 0 else x[..., -1]
        return ((x - x.min()) / (x.max() - x.min()).clamp(min=1e-30)).numpy()
    x = x.reshape(len(x), 1, -1)
    return ((x - x.amin(0)) / (x.amax(0) - x.amin(0)).clamp(min=1e-30)).numpy()


def episode_video(
    rollout: TensorDictBase,
    transform: EpisodicCuriosityTransform,
    path: PathLike,
    *,
    position_key: NestedKey = ("info", "position"),
    max_frames: int = 150,
    renderings: Sequence[np.ndarray] | None = None,
    show_progress: bool = False,
) -> None:
    """Writes a GIF: the view, the nearest memory, the path with stored states, and the bonus.

    Args:
        rollout: trajectories. The first episode of the first env is shown, up to 2,000 steps.
        transform: scores the episode afresh. It is left as it is.
        path: the GIF to write.
        position_key: x and y for the path. Without it, the embeddings' two main axes are drawn.
        max_frames: longer episodes skip steps.
        renderings: an RGB image for each step, to show instead of the observation.
        show_progress: show a progress bar on a terminal.
    """
    network = transform.network
    time_dim, frames, embeddings, near = _embed_first_episode(rollout, network, transform.in_keys)
    steps = len(near)
    transform = transform.clone()
    scored = transform.score(rollout, details=True)["next"]
    first_env = (0,) * time_dim

    def select_episode(x: torch.Tensor) -> torch.Tensor:
        return x[first_env].reshape(rollout.shape[time_dim], -1)[:steps].cpu()

    # Step t leads to frame t + 1, and frame 0 is always stored.
    details = scored[get_sibling_key(transform.in_keys[0], "curiosity")]
    bonus = select_episode(scored[transform.out_keys[0]])[:, 0].roll(1)
    stored = select_episode(details["inserted"])[:, 0].roll(1)
    bonus[0] = 0
    stored[0] = True
    if (position := rollout.get(position_key, None)) is not None and position.any():
        positions, title = select_episode(position)[:, :2], "path and memories"
    else:
        axes = torch.linalg.svd(embeddings - embeddings.mean(0)).Vh
        positions, title = embeddings @ axes[[0, min(1, len(axes) - 1)]].T, "path in the embedding"

    figure = Figure((6, 3.1), dpi=80)
    canvas = FigureCanvasAgg(figure)
    grid = {"left": 0.13, "right": 0.98, "top": 0.91, "bottom": 0.15, "wspace": 0.06}
    panels = figure.subplot_mosaic("vnp;bbb", height_ratios=[2, 1], gridspec_kw=grid)
    pictures = _to_images(frames) if renderings is None else renderings
    aspect: Any = "auto" if renderings is None else "equal"
    view, nearest = (panels[k].imshow(pictures[0], vmin=0, vmax=1, aspect=aspect) for k in "vn")
    for key, text in zip("vnp", ("view", "nearest memory", title), strict=True):
        panels[key].set(title=text, xticks=[], yticks=[])
    panels["p"].plot(*positions.T, color="0.9")
    panels["p"].set_aspect("equal", "datalim")
    path_line, stored_points, agent = (
        panels["p"].plot([], s, ms=4)[0] for s in ("C0", "C1.", "ko")
    )
    panels["b"].vlines(range(steps), 0, bonus, "C1")
    panels["b"].set(xlabel="step", ylabel="bonus")
    cursor = panels["b"].axvline(0, color="k")
    images = []
    times = range(0, steps, -(-steps // max_frames))
    for now in tqdm(times, unit="frame", leave=False, disable=None if show_progress else True):
        earlier = stored[: max(now, 1)].nonzero()[:, 0]
        view.set_data(pictures[now])
        nearest.set_data(pictures[int(earlier[near[now, earlier].argmax()])])
        path_line.set_data(*positions[: now + 1].T)
        stored_points.set_data(*positions[earlier].T)
        agent.set_data(*positions[now : now + 1].T)
        cursor.set_xdata([now, now])
        canvas.draw()
        images.append(np.array(canvas.buffer_rgba())[..., :3])
    _write_gif(images, path)


def write_plain_video(images: Sequence[np.ndarray], path: PathLike, max_frames: int = 150) -> None:
    """Writes RGB images as a GIF. Longer sequences skip images."""
    _write_gif(list(images[:: -(-len(images) // max_frames)]), path)


def _write_gif(images: list[np.ndarray], path: PathLike) -> None:
    # With one palette, a frame stores only what has changed.
    palette = Image.fromarray(np.concatenate(images[::4])).quantize(255, Image.Quantize.FASTOCTREE)
    first, *rest = (
        Image.fromarray(image).quantize(palette=palette, dither=Image.Dither.NONE)
        for image in images
    )
    first.save(path, save_all=True, append_images=rest, duration=120, loop=0, optimize=True)
