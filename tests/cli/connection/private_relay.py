"""Runs a command in a network namespace whose addresses lead to Unix sockets.

Usage: private_relay.py HOST:PORT=SOCKET... -- COMMAND...
"""

import contextlib
import socket
import subprocess
import sys
import threading


def pump(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while chunk := source.recv(65536):
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)


def serve(listener: socket.socket, path: str) -> None:
    while True:
        client, _ = listener.accept()
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = socket.socket(socket.AF_UNIX)
        server.connect(path)
        for ends in [(client, server), (server, client)]:
            threading.Thread(target=pump, args=ends, daemon=True).start()


def main() -> int:
    divide = sys.argv.index("--")
    for route in sys.argv[1:divide]:
        address, path = route.split("=")
        host, port = address.split(":")
        listener = socket.create_server((host, int(port)))
        threading.Thread(target=serve, args=(listener, path), daemon=True).start()
    return subprocess.call(sys.argv[divide + 1 :])


if __name__ == "__main__":
    sys.exit(main())
