"""Lays out the ranks' parts in a block. Ranks that hold the same bytes, as with MLA, share one part."""

from dataclasses import replace

from .client import Hello, Kind
from .keys import digest
from .messages import Part, Place, Position


def arrange(hello: Hello, parts: dict[Position, Part]) -> tuple[Hello, dict[Position, Place]]:
    """Given the Hello of blocks with a part for every rank, returns the one to use and the ranks' places.

    Version 0.1 of the connector stored replicas apart. So each earlier kind can be loaded in both forms.
    """
    places, size, unshared = {}, 0, 0
    for (stage, rank), part in sorted(parts.items()):
        first = rank - rank % part.replicas
        alike = all(parts.get((stage, first + i)) == part for i in range(part.replicas))
        replica, replicas = (rank - first, part.replicas) if alike else (0, 1)
        if not replica:
            size += part.size
        places[stage, rank] = Place(size - part.size, unshared, replica, replicas)
        unshared += part.size
    if size == unshared:
        return hello, places

    def shared(namespace: str) -> str:
        return digest(namespace, sorted(places.items()))[:16].hex()

    earlier = (*(Kind(shared(kind.namespace), size) for kind in hello.earlier), *hello.earlier)
    own = Kind(shared(hello.namespace), size)
    earlier = tuple(kind for kind in earlier if kind != own)
    return replace(hello, namespace=own.namespace, block_bytes=size, earlier=earlier), places
