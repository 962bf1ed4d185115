"""Copies blocks between two processes' shared memory, with one call a block and no checksum."""

import mmap
import socket
import struct
import sys

import numpy as np
from rounds import HOST, TOTAL, Bytes, Round, serve, spawn

PORT = 26010
REQUEST = struct.Struct("<QQ")


def shared_memory() -> Bytes:
    return np.frombuffer(mmap.mmap(-1, TOTAL), np.uint8)


def send() -> None:
    memory = shared_memory()
    with socket.create_connection((HOST, PORT)) as link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while request := link.recv(REQUEST.size, socket.MSG_WAITALL):
            blocks = Round(*REQUEST.unpack(request))
            source = blocks.at(memory)
            blocks.write(source)
            link.sendall(b".")
            link.recv(1)
            for block in source:
                link.sendall(block.data)


class PlainCopy:
    def __init__(self) -> None:
        self.memory = shared_memory()
        with socket.create_server((HOST, PORT)) as listener:
            spawn(sys.executable, __file__, "send")
            self.link, _ = listener.accept()

    def fill(self, blocks: Round) -> None:
        self.target = blocks.at(self.memory)
        self.link.sendall(REQUEST.pack(blocks.block_bytes, blocks.number))
        self.link.recv(1)

    def move(self, blocks: Round) -> None:
        self.link.sendall(b".")
        for block in self.target:
            self.link.recv_into(block.data, 0, socket.MSG_WAITALL)

    def check(self, blocks: Round) -> None:
        blocks.check(self.target)


if __name__ == "__main__":
    if sys.argv[1:] == ["send"]:
        send()
    else:
        serve(PlainCopy())
