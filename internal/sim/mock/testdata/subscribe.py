"""Prints three live event batches and then a replay, read through libzmq."""

import sys

import msgspec
import zmq


def main(events: str, replay: str) -> None:
    context = zmq.Context()
    context.setsockopt(zmq.RCVTIMEO, 30_000)
    subscriber = context.socket(zmq.SUB)
    subscriber.subscribe(b"")
    subscriber.connect(events)
    for _ in range(3):
        _topic, seq, payload = subscriber.recv_multipart()
        _time, batch, _rank = msgspec.msgpack.decode(payload)
        for event in batch:
            fields = [event[name] for name in ("type", "token_ids", "extra_keys") if name in event]
            print(int.from_bytes(seq, "big"), *fields)

    dealer = context.socket(zmq.DEALER)
    dealer.connect(replay)
    dealer.send_multipart([b"", bytes(8)])
    replayed = []
    while (frames := dealer.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
        replayed.append(int.from_bytes(frames[2], "big"))
    print("replayed", replayed)


if __name__ == "__main__":
    main(*sys.argv[1:])
