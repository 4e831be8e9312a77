"""The live page's server. It answers `/` and `/data`, and serves no file by its path."""

import contextlib
import ipaddress
import json
import os
import socket
import socketserver
import threading
import zlib
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from raynas.errors import InputError
from raynas.report.follower import Follower
from raynas.report.page import page
from raynas.report.view import view
from raynas.storage.directory import RunDirectory
from raynas.system import activity


class Watched:
    """A run's latest view. It is made only when asked for, and once for all browsers."""

    def __init__(self, folder: RunDirectory) -> None:
        self._folder, self._follower = folder, Follower(folder.journal)
        self._lock = threading.Lock()
        self._version, self._view = "", "null"
        self._error: str | None = None

    def data(self, known: str = "") -> bytes:
        """The view is left out if the browser has that version."""
        with self._lock:
            folder = self._folder
            stamps = [_stamp(path) for path in (folder.journal, folder.facts, folder.audit)]
            version = f"{zlib.crc32(repr(stamps).encode()):x}"
            if version != self._version:
                self._version = version
                self._update()
            shown, error = "null" if known == version else self._view, self._error
        head = {"version": version, "error": error, "activity": activity.read(folder.activity)}
        return f'{json.dumps(head)[:-1]},"view":{shown}}}'.encode()

    def _update(self) -> None:
        try:
            shown = view(self._folder, self._follower.read())
            self._view = json.dumps(shown, separators=(",", ":"), allow_nan=False)
            self._error = None
        except (InputError, OSError) as error:
            self._error = str(error)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            self._error = f"{self._folder.name} holds data that cannot be drawn: {error!r}"
            self._follower = Follower(self._folder.journal)


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


class Server(socketserver.ThreadingTCPServer):
    """Serves one run's page. On loopback, only to users who may read the run's files."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, folder: RunDirectory, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.watched, self._folder, self._host = Watched(folder), folder, host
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
        if not self.is_private or _is_public(self._folder):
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
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError):
            for fields in map(str.split, Path(table).read_text().splitlines()[1:]):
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
            known = parse_qs(query).get("known", [""])[0]
            self._send("application/json", self.server.watched.data(known))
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
