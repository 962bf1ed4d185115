"""A libzmq peer for the tests. It prints its port, then plays the role given."""

import sys

import zmq

SIZES = [0, 1, 255, 256, 70_000, 3_000_000]


def main(role: str, endpoint: str) -> None:
    socket = zmq.Context().socket(zmq.ROUTER if role == "router" else zmq.XPUB)
    if role == "pinging":
        socket.heartbeat_ivl, socket.heartbeat_timeout = 20, 1000
    if role == "connecting":
        socket.connect(endpoint)
    else:
        socket.bind(endpoint)
    print(socket.getsockopt_string(zmq.LAST_ENDPOINT), flush=True)

    request = socket.recv_multipart()  # An XPUB socket receives the subscription.
    if role != "router":
        assert request == [b"\x01"], request
    if role in ("pinging", "quiet"):
        sys.stdin.readline()
    head = request[:2] if role == "router" else [b"topic"]
    for size in SIZES:
        socket.send_multipart([*head, b"x" * size])
    sys.stdin.read()


main(*sys.argv[1:])
