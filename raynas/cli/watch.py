"""`raynas watch`"""

import argparse
import errno
import gc
import threading

from raynas.errors import InputError, listing, require_number
from raynas.report.server import Server
from raynas.storage.directory import RunDirectory
from raynas.system.progress import say

PORT = 8377


def main(arguments: argparse.Namespace) -> None:
    folders = list(map(RunDirectory, dict.fromkeys(arguments.runs)))
    awaited = []
    for folder in folders:
        if folder.path.is_file():
            raise InputError(
                f"{folder.name} is a file. Give the run directory, such as runs/config"
            )
        if folder.journal.exists() and folder.journal.stat().st_size:
            folder.about()
        else:
            awaited.append(folder.name)
    with _server(folders, arguments.host, arguments.port) as server:
        for name in awaited:
            say(f"{name} holds no run yet; the page waits for one")
        if not server.is_private:
            say("warning: the page has no password, and whoever reaches this port can read the run")
        say(f"Watching {listing(folder.name for folder in folders)} until Ctrl-C, at")
        print(server.url, flush=True)
        gc.set_threshold(100_000)  # Results are never freed, so collecting them is wasted.
        # A long journal is read while the browser opens.
        threading.Thread(target=server.watched.data, daemon=True).start()
        server.serve_forever()


def _server(folders: list[RunDirectory], host: str, port: int | None) -> Server:
    if port is not None:
        require_number("--port", port, 0, most=65535, whole=True)
    if not host.strip():  # To a socket, that would mean every address.
        raise InputError("--host is empty. Give an address of this machine, such as 127.0.0.1")
    try:
        return Server(folders, host.strip("[]"), PORT if port is None else port)
    except (OSError, TypeError) as error:  # The latter for a name that cannot be encoded.
        if getattr(error, "errno", None) != errno.EADDRINUSE:
            cause = getattr(error, "strerror", error)
            raise InputError(f"cannot listen on {host}, port {port or PORT}: {cause}") from None
        if port is None:
            return _server(folders, host, 0)
        raise InputError(f"port {port} is taken. Give another --port, or leave it out") from None
