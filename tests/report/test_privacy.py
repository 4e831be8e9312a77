import http.client
import os
import socket
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from raynas.report.server import Server
from raynas.storage.directory import RunDirectory


def status(server, user):
    os.seteuid(user)  # A socket belongs to the user who made it.
    try:
        client = socket.socket()
    finally:
        os.seteuid(0)
    with client:
        client.connect(server.server_address)
        client.sendall(b"GET /data HTTP/1.0\r\nHost: localhost\r\n\r\n")
        with http.client.HTTPResponse(client) as response:
            response.begin()
            return response.status


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="it needs root on Linux")
@pytest.mark.parametrize(
    ("folder_mode", "journal_mode", "others_get"),
    [(0o755, 0o644, 200), (0o700, 0o644, 403), (0o755, 0o600, 403)],
)
def test_the_page_is_no_more_open_than_the_run(folder_mode, journal_mode, others_get):
    with tempfile.TemporaryDirectory(dir="/tmp") as run:
        Path(run, "journal.jsonl").touch()
        Path(run, "journal.jsonl").chmod(journal_mode)
        Path(run).chmod(folder_mode)
        with Server([RunDirectory(run)], "127.0.0.1", 0) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                assert (status(server, 0), status(server, 65534)) == (200, others_get)
            finally:
                server.shutdown()
