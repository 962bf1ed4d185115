"""An engine's two sockets on libzmq, with one chain of blocks in the replay buffer."""

import sys

import msgspec
import zmq

BLOCK = 256


def batch(n: int) -> bytes:
    event = {
        "type": "BlockStored",
        "block_hashes": [n + 1],
        "parent_block_hash": n or None,
        "token_ids": list(range(n * BLOCK, (n + 1) * BLOCK)),
        "block_size": BLOCK,
    }
    return msgspec.msgpack.encode([float(n), [event], 0])


def main(batches: int) -> None:
    history = [batch(n) for n in range(batches)]
    context = zmq.Context()
    events, replay = context.socket(zmq.PUB), context.socket(zmq.ROUTER)
    replay.sndbuf = 4096  # As on a slow network, replies wait in the router's own queue.
    for socket in (events, replay):
        socket.bind("tcp://127.0.0.1:*")
        print(socket.getsockopt_string(zmq.LAST_ENDPOINT), flush=True)
    while True:
        client, _, start = replay.recv_multipart()
        for n in range(int.from_bytes(start, "big"), batches):
            replay.send_multipart([client, b"", b"kv", n.to_bytes(8, "big"), history[n]])
        replay.send_multipart([client, b"", b"", b"\xff" * 8, b""])


main(int(sys.argv[1]))
