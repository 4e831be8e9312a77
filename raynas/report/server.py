"""The live page's server. It answers `/` and `/data`, and serves no file by its path."""

import contextlib
import ipaddress
import json
import os
import socket
import socketserver
import threading
import zlib
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from raynas.errors import InputError
from raynas.report.follower import ColumnarHistory, Follower
from raynas.report.page import page
from raynas.report.runs import compared
from raynas.report.table import table
from raynas.report.view import view
from raynas.storage.directory import RunDirectory
from raynas.system import activity


class _Followed:
    """A run's latest history and view. They are made only when asked for, once for all browsers."""

    def __init__(self, folder: RunDirectory) -> None:
        self.folder, self._follower = folder, Follower(folder.journal)
        self.version, self.history = "", ColumnarHistory()
        self.error: str | None = None
        self._view, self._viewed = "null", ""

    def update(self) -> None:
        folder = self.folder
        paths = folder.journal, folder.facts, folder.audit, folder.path / "checkpoints"
        version = f"{zlib.crc32(repr(list(map(_stamp, paths))).encode()):x}"
        if version != self.version:
            self.version, self.error = version, None
            with self._explained():
                self.history = self._follower.read()

    def view(self) -> str:
        if self._viewed != self.version and not self.error:
            self._viewed = self.version
            with self._explained():
                self._view = _json(view(self.folder, self.history))
        return self._view

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            self.error = str(error)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            self.error = f"{self.folder.name} holds data that cannot be drawn: {error!r}"
            self._follower = Follower(self.folder.journal)


class Watched:
    """Answers a page's requests for the data of one run, and for the comparison of all."""

    def __init__(self, folders: Sequence[RunDirectory]) -> None:
        self._runs, self._lock = list(map(_Followed, folders)), threading.Lock()

    def data(self, known: str = "", rows: str = "", place: str = "") -> bytes:
        """It leaves out what the browser has: the `known` view, and the table's `rows`."""
        at = next((at for at in range(len(self._runs)) if str(at) == place), 0)
        run, shown = self._runs[at], "null"
        with self._lock:
            for each in self._runs:
                each.update()
            version = "-".join([str(at), *(each.version for each in self._runs)])
            head: dict[str, Any] = {"version": version, "run": at}
            if version != known:
                shown = run.view()
                head["table"] = None if run.error else table(run.history, rows)
                head["names"] = [each.folder.name for each in self._runs]
                head["comparison"] = self._comparison() if len(self._runs) > 1 else None
        head |= {"error": run.error, "activity": activity.read(run.folder.activity)}
        return f'{_json(head)[:-1]},"view":{shown}}}'.encode()

    def _comparison(self) -> dict[str, Any]:
        try:
            return compared({x.folder.name: x.history for x in self._runs if not x.error})
        except InputError as error:
            return {"error": str(error)}


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


class Server(socketserver.ThreadingTCPServer):
    """Serves the page of one run or several. On loopback, only to users who may read them."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, folders: Sequence[RunDirectory], host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.watched, self._folders, self._host = Watched(folders), folders, host
        bound = ipaddress.ip_address(self.socket.getsockname()[0])
        self.is_private = bound.is_loopback
        name = socket.gethostname() if bound.is_unspecified else host
        self.url = f"http://{f'[{name}]' if ':' in name else name}:{self.server_address[1]}/"

    def answers_to(self, host: str) -> bool:
        """Whether to accept that Host header. This guards a loopback server from DNS rebinding."""
        if not self.is_private:
            return True
        try:
            name = urlsplit(f"//{host}").hostname or ""
            own = name in ("localhost", self._host.lower())
            return own or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False

    def serves(self, port: int) -> bool:
        """Whether to answer that client. Loopback is open to every user of the machine."""
        if not self.is_private or all(map(_is_public, self._folders)):
            return True
        return all(user in (0, os.geteuid()) for user in _users(port, self.server_address[1]))


def _is_public(folder: RunDirectory) -> bool:
    """Whether any user of this machine may read the run's files."""
    path = folder.path.resolve()
    try:
        can_enter = all(parent.stat().st_mode & 0o001 for parent in (path, *path.parents))
        return can_enter and bool(folder.journal.stat().st_mode & 0o004)
    except OSError:
        return False


def _users(client_port: int, server_port: int) -> set[int]:
    """The owners of local sockets between those ports. Only Linux tells."""
    users, ends = set(), (f"{client_port:04X}", f"{server_port:04X}")
    for path in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError):
            for fields in map(str.split, Path(path).read_text().splitlines()[1:]):
                if (fields[1][-4:], fields[2][-4:]) == ends:
                    users.add(int(fields[7]))
    return users


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # A tab was closed.
            super().handle()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if not self.server.answers_to(self.headers.get("Host", "")):
            self.send_error(HTTPStatus.FORBIDDEN, explain="Open the page as localhost")
        elif not self.server.serves(self.client_address[1]):
            self.send_error(HTTPStatus.FORBIDDEN, explain="This run is private to another user")
        elif path == "/":
            self._send("text/html; charset=utf-8", page(None))
        elif path == "/data":
            given = [parse_qs(query).get(name, [""])[0] for name in ("known", "rows", "run")]
            self._send("application/json", self.server.watched.data(*given))
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _send(self, kind: str, content: bytes) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: object, **__: object) -> None:
        """Log nothing: two requests a second would scroll the page's URL out of the terminal."""
