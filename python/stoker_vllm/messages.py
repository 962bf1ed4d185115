"""What the scheduler and the ranks tell each other, through vLLM, at each step."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

# A stored block on the device: one block, or with a hybrid cache a row of them.
BlockId: TypeAlias = int | tuple[int, ...]
# Stands in a row for a block that is outside its window, which a load skips.
ABSENT = -1
# A rank's place in the pipeline, and among the tensor ranks.
Position: TypeAlias = tuple[int, int]


class Copy(NamedTuple):
    """Copies device blocks from or to offsets in a session's memory. Every rank copies its own part."""

    session: str
    lease: int
    blocks: list[BlockId]
    offsets: list[int]
    # The request that waits for a load. A save has none.
    request: str | None = None
    # Whether the blocks have a part for every rank, though some ranks are replicas.
    unshared: bool = False


class Copied(NamedTuple):
    """One rank has finished with a copy, and will not touch its memory again.

    With the lease 0 it says whether the rank has mapped and pinned the session's memory.
    """

    copy: tuple[str, int]
    ok: bool
    seconds: float
    request: str | None


@dataclass
class Plan:
    session: str | None = None
    loads: list[Copy] = field(default_factory=list)
    saves: list[Copy] = field(default_factory=list)


class Part(NamedTuple):
    """One rank's part of each block."""

    size: int
    # Everything that decides what the bytes mean: device, attention back end, dtype, shape and order.
    layout: str
    machine: str
    # How many consecutive tensor ranks hold the same bytes, as they do with latent attention.
    replicas: int = 1
    # Two things in `layout`, in words.
    chip: str = ""
    backend: str = ""


class Place(NamedTuple):
    """Where a rank's part starts in a block, and which of that part's replicas the rank is."""

    offset: int
    # Where it starts in a block that has a part for every rank.
    unshared_offset: int
    replica: int = 0
    replicas: int = 1
