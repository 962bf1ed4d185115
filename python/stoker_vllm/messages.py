"""What the scheduler and the ranks tell each other, through vLLM, at each step."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Copy(NamedTuple):
    """Copies device blocks from or to offsets in a session's memory. Every rank copies its own part."""

    session: str
    lease: int
    blocks: list[int]
    offsets: list[int]
    # The request that waits for a load. A save has none.
    request: str | None = None


class Copied(NamedTuple):
    """One rank has finished with a copy, and will not touch its memory again."""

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
