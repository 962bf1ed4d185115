"""Has one LMCache server read blocks from another over NIXL's TCP, as it does for an engine's lookup."""

import json
import os
import signal
import sys
from dataclasses import replace
from urllib.request import urlopen
from uuid import uuid4

import numpy as np
from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey, RegisterEngineDrivenContextPayload
from lmcache.v1.multiprocess.transport.factory import RequestClientFactory
from rounds import HOST, PATIENCE, TOTAL, Bytes, Round, serve, spawn, until, until_listening

COORDINATOR = 26030
TOKENS = 16
LMCACHE = os.path.join(os.path.dirname(sys.executable), "lmcache")


class Server:
    def __init__(self, port: int) -> None:
        self.port = port
        self.process = spawn(
            *(LMCACHE, "server", f"--host={HOST}", f"--port={port}", f"--chunk-size={TOKENS}"),
            *(f"--http-host={HOST}", f"--http-port={port + 1}", f"--prometheus-port={port + 2}"),
            *(f"--l1-size-gb={1.5 * TOTAL / 2**30}", "--no-l1-use-lazy", "--eviction-policy=LRU"),
            *(
                "--supported-transfer-mode=auto",
                f"--shm-name={uuid4().hex}",
                f"--p2p-advertise-url={HOST}:{port + 3}",
            ),
            *(f"--coordinator-url=http://{HOST}:{COORDINATOR}", f"--coordinator-advertise-ip={HOST}"),
        )
        self.memory: Bytes | None = None

    def connect(self) -> None:
        until_listening(self.port + 1)
        self.client = RequestClientFactory.create(f"tcp://{HOST}:{self.port}")

    def register(self, blocks: Round) -> None:
        """Poses as an engine of one layer, whose id is the size of its blocks."""
        size = blocks.block_bytes
        engine = RegisterEngineDrivenContextPayload(
            size, f"m{size}", 1, TOKENS, 1, size // TOKENS // 4, "float16", False
        )
        pool = self.client.register_kv_cache_engine_driven_context(engine).result(PATIENCE)
        if self.memory is None:
            path = f"/dev/shm/{pool.shm_name.lstrip('/')}"
            self.memory = np.asarray(np.memmap(path, np.uint8))
            os.unlink(path)  # The server is killed, and would leave it behind.

    def slots(self, blocks: Round, reply: dict) -> list[Bytes]:
        assert self.memory is not None
        return blocks.at(self.memory, [slot["offset"] for slot in reply.get("slots", [])])


class LMCacheRead:
    """With peers enabled a server burns CPU while it is idle, so both are stopped between rounds."""

    def __init__(self) -> None:
        spawn(
            *(LMCACHE, "coordinator", f"--host={HOST}", f"--port={COORDINATOR}"),
            *(f"--chunk-size={TOKENS}", "--instance-timeout=3600"),
        )
        until_listening(COORDINATOR)
        self.servers = self.source, self.target = Server(26040), Server(26050)
        for server in self.servers:
            server.connect()
        until("the servers' meeting", self.met)

    def met(self) -> bool:
        with urlopen(f"http://{HOST}:{self.target.port + 1}/status") as reply:
            return json.load(reply)["p2p_peer_count"] == 1

    def fill(self, blocks: Round) -> None:
        for server in self.servers:
            server.process.send_signal(signal.SIGCONT)
            server.register(blocks)
        tokens, engine = [blocks.number] * (blocks.count * TOKENS), blocks.block_bytes
        self.key = IPCCacheServerKey.from_token_ids(
            f"m{engine}", 1, 0, tokens, 0, len(tokens), str(blocks.number)
        )
        reply = self.source.client.prepare_store(self.key, engine).result(PATIENCE)
        blocks.write(self.source.slots(blocks, reply.context))
        assert self.source.client.commit_store(self.key, engine, b"").result(PATIENCE)

    def move(self, blocks: Round) -> None:
        self.target.client.lookup(replace(self.key, worker_id=None), 1).result(PATIENCE)
        self.found = self.target.client.wait_prefetch_status(self.key.request_id, PATIENCE).result(PATIENCE)

    def check(self, blocks: Round) -> None:
        assert self.found == blocks.count, f"the lookup found {self.found} of {blocks.count} blocks"
        reply = self.target.client.prepare_retrieve(self.key, blocks.block_bytes).result(PATIENCE)
        blocks.check(self.target.slots(blocks, reply.context))
        self.target.client.commit_retrieve(self.key, blocks.block_bytes).result(PATIENCE)
        for server in self.servers:
            server.client.end_session(self.key.request_id).result(PATIENCE)
            server.client.clear(True).result(PATIENCE)
            server.process.send_signal(signal.SIGSTOP)


if __name__ == "__main__":
    serve(LMCacheRead())
