"""Random mazes, and their translation into Doom maps."""

from __future__ import annotations

import struct
from dataclasses import dataclass

import numpy as np

TILE = 96
_WALLS = [
    "BRICK1", "BRICK7", "BRICK10", "BROWN1", "BROWNGRN", "COMPBLUE", "CRACKLE2", "GRAY1",
    "GSTONE1", "MARBLE1", "METAL2", "PANEL4", "REDWALL", "ROCK4", "SILVER1", "SKIN2",
    "SP_HOT1", "STARGR1", "STARTAN2", "STONE2", "STUCCO", "TEKGREN2", "WOOD1", "ZIMMER1",
]  # fmt: skip
_FLOORS = [
    "FLAT1", "FLAT14", "FLAT5_4", "FLOOR0_1", "FLOOR1_1", "FLOOR1_6", "FLOOR4_8", "FLOOR5_1",
    "FLOOR7_2", "GRASS1", "MFLR8_2", "RROCK09",
]  # fmt: skip
_NEIGHBOURS = [(0, 1), (1, 0), (0, -1), (-1, 0)]
_PLAYER, _ARMOUR, _PICKUP = 1, 2018, 2014
_DOOR = {"special": 12, "arg1": 32, "arg2": 105, "playerpush": True, "repeatspecial": True}
Tile = tuple[int, int]


@dataclass
class Layout:
    """A maze on a grid of tiles. Those with two odd coordinates are junctions."""

    tiles: list[Tile]
    passages: list[Tile]

    @classmethod
    def generate(cls, size: int, rng: np.random.Generator) -> Layout:
        """Carves ``size`` by ``size`` junctions depth first, and then opens a few loops."""
        junctions = [(x, y) for x in range(1, 2 * size, 2) for y in range(1, 2 * size, 2)]
        path = [junctions[rng.integers(len(junctions))]]
        unseen, passages = set(junctions) - set(path), set()
        while path:
            x, y = path[-1]
            options = [(dx, dy) for dx, dy in _NEIGHBOURS if (x + 2 * dx, y + 2 * dy) in unseen]
            if not options:
                path.pop()
                continue
            dx, dy = options[rng.integers(len(options))]
            passages.add((x + dx, y + dy))
            path.append((x + 2 * dx, y + 2 * dy))
            unseen.remove(path[-1])
        inner = range(1, 2 * size)
        walls = [(x, y) for x in inner for y in inner if (x + y) % 2 and (x, y) not in passages]
        passages.update(walls[i] for i in rng.permutation(len(walls))[: size // 2])
        return cls(junctions + sorted(passages), sorted(passages))

    def compute_distances(self, start: Tile) -> dict[Tile, int]:
        """The number of tiles to walk from ``start`` to each tile."""
        free, distance, queue = set(self.tiles), {start: 0}, [start]
        for x, y in queue:
            for dx, dy in _NEIGHBOURS:
                if (tile := (x + dx, y + dy)) in free and tile not in distance:
                    distance[tile] = distance[x, y] + 1
                    queue.append(tile)
        return distance


def get_tile_center(tile: Tile) -> tuple[float, float]:
    return (tile[0] + 0.5) * TILE, (tile[1] + 0.5) * TILE


def _format_block(kind: str, **fields: object) -> str:
    def format_value(value: object) -> str:
        return f'"{value}"' if isinstance(value, str) else str(value).lower()

    body = "".join(f"{name}={format_value(value)};" for name, value in fields.items())
    return kind + "{" + body + "}"


def build_wad(
    layout: Layout,
    rng: np.random.Generator,
    *,
    goal: Tile | None,
    pickups: list[Tile],
    doors: list[Tile],
) -> bytes:
    """A PWAD with one UDMF map: a sector for each tile, textured by region.

    A door is a slab that fills its tile. It rises when the player walks into it, and closes
    again after a while.
    """
    width = max(map(max, layout.tiles)) + 2
    regions = width // 3 + 1
    walls, floors = rng.choice(_WALLS, (regions, regions)), rng.choice(_FLOORS, (regions, regions))
    sector = {tile: index for index, tile in enumerate(layout.tiles)}
    blocks = ['namespace="zdoom";']
    blocks += [
        _format_block("vertex", x=x * TILE, y=y * TILE) for x in range(width) for y in range(width)
    ]
    sides = 0
    for (x, y), index in sector.items():
        region = x // 3, y // 3
        blocks.append(
            _format_block(
                "sector",
                heightceiling=0 if (x, y) in doors else 128,
                texturefloor=str(floors[region]),
                textureceiling="CEIL3_5",
                lightlevel=208,
            )
        )
        # Clockwise, so that each edge has the tile on its right.
        corners = [(x, y + 1), (x + 1, y + 1), (x + 1, y), (x, y), (x, y + 1)]
        for (dx, dy), a, b in zip(_NEIGHBOURS, corners, corners[1:], strict=False):
            ends = {"v1": a[0] * width + a[1], "v2": b[0] * width + b[1], "sidefront": sides}
            other = (x + dx, y + dy)
            if other not in sector:
                blocks.append(
                    _format_block("sidedef", sector=index, texturemiddle=str(walls[region]))
                )
                blocks.append(_format_block("linedef", **ends, blocking=True))
                sides += 1
            elif other in layout.passages:  # Seen from the junction: a door opens from the front.
                for owner in (index, sector[other]):
                    blocks.append(_format_block("sidedef", sector=owner, texturetop="BIGDOOR2"))
                special = _DOOR if other in doors else {}
                blocks.append(
                    _format_block("linedef", **ends, sideback=sides + 1, twosided=True, **special)
                )
                sides += 2
    things = [(_PLAYER, layout.tiles[0]), *((_PICKUP, tile) for tile in pickups)]
    for kind, tile in things + ([] if goal is None else [(_ARMOUR, goal)]):
        x_map, y_map = get_tile_center(tile)
        skills = {f"skill{level}": True for level in range(1, 6)}
        blocks.append(_format_block("thing", x=x_map, y=y_map, type=kind, single=True, **skills))
    return _pack_lumps({"MAP01": b"", "TEXTMAP": "\n".join(blocks).encode(), "ENDMAP": b""})


def _pack_lumps(lumps: dict[str, bytes]) -> bytes:
    directory, offset = b"", 12
    for name, data in lumps.items():
        directory += struct.pack("<ii8s", offset, len(data), name.encode())
        offset += len(data)
    return struct.pack("<4sii", b"PWAD", len(lumps), offset) + b"".join(lumps.values()) + directory
