"""Reads blocks with Mooncake Store over TCP, from a client that lends memory into a registered buffer."""

import mmap
import sys
from pathlib import Path

import mooncake
import numpy as np
from mooncake.store import MooncakeDistributedStore
from rounds import HOST, TOTAL, Round, serve, spawn, until, until_listening

MASTER, METRICS = 26020, 26021
# The most keys of one call. Several thousand overflow the queue of Mooncake's TCP transport, and fail.
BATCH = 256


class Client:
    def __init__(self, lent_bytes: int) -> None:
        self.store = MooncakeDistributedStore()
        assert (
            self.store.setup(HOST, "P2PHANDSHAKE", lent_bytes, 16 << 20, "tcp", "", f"{HOST}:{MASTER}") == 0
        )
        self.memory = np.frombuffer(mmap.mmap(-1, TOTAL), np.uint8)
        assert self.store.register_buffer(self.memory.ctypes.data, TOTAL) == 0

    def batches(self, blocks: Round) -> list[tuple[list[str], list[int], list[int]]]:
        """Returns the keys, addresses and sizes of the blocks."""
        keys = [f"{blocks.number}-{index}" for index in range(blocks.count)]
        addresses = [block.ctypes.data for block in blocks.at(self.memory)]
        sizes = [blocks.block_bytes] * blocks.count
        cuts = [slice(first, first + BATCH) for first in range(0, blocks.count, BATCH)]
        return [(keys[cut], addresses[cut], sizes[cut]) for cut in cuts]


def lend() -> None:
    client = Client(TOTAL * 3 // 2)
    for line in sys.stdin:
        blocks = Round(*map(int, line.split()))
        blocks.write(blocks.at(client.memory))
        for batch in client.batches(blocks):
            assert not any(client.store.batch_put_from(*batch))


class MooncakeGet(Client):
    def __init__(self) -> None:
        # The command of that name is a wrapper, whose CPU time is not the master's.
        master = Path(mooncake.__file__).with_name("mooncake_master")
        master.chmod(0o755)
        spawn(
            str(master),
            *(
                f"--rpc_address={HOST}",
                f"--rpc_port={MASTER}",
                f"--metrics_host={HOST}",
                f"--metrics_port={METRICS}",
            ),
        )
        until_listening(MASTER)
        self.lender = spawn(sys.executable, __file__, "lend")
        super().__init__(0)

    def fill(self, blocks: Round) -> None:
        self.wanted = self.batches(blocks)
        assert self.lender.stdin
        self.lender.stdin.write(b"%d %d\n" % (blocks.block_bytes, blocks.number))
        self.lender.stdin.flush()
        until("the lender's blocks", lambda: set(self.store.batch_is_exist(self.wanted[-1][0])) == {1})

    def move(self, blocks: Round) -> None:
        self.sizes = {size for batch in self.wanted for size in self.store.batch_get_into(*batch)}

    def check(self, blocks: Round) -> None:
        assert self.sizes == {blocks.block_bytes}, f"the reads gave {self.sizes}"
        blocks.check(blocks.at(self.memory))
        assert self.store.remove_all(True) == blocks.count


if __name__ == "__main__":
    if sys.argv[1:] == ["lend"]:
        lend()
    else:
        serve(MooncakeGet())
