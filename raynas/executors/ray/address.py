"""Finding a running cluster, and joining it or saying quickly why that cannot be done."""

import os
import socket
from typing import Any

import psutil
import ray

from raynas.errors import InputError
from raynas.system.progress import say
from raynas.system.ray_internals import parse_address, read_ray_address
from raynas.system.scoped import environment

CONNECT_SECONDS = 10
_HTTP2_HELLO, _HTTP2_SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"  # Ray speaks gRPC.
_FORM = "Give the head's HOST:PORT, as `ray start` prints it"


def found(given: str | None) -> str | None:
    """The cluster to join: the one named, or the one that runs on this machine, or none."""
    address = (given or "").strip()
    preset, source = os.environ.get("RAY_ADDRESS", ""), ""
    if address in ("", "auto") and preset and not preset.startswith("http"):  # That is for jobs.
        address, source = preset, " (from $RAY_ADDRESS)"
    if address == "local":
        return None
    if address not in ("", "auto"):
        if problem := _unreachable(address):
            raise InputError(f"cannot reach Ray at {address}{source}: {problem}")
        return address
    running = read_ray_address()  # What `ray start` has recorded. It may outlast a crash.
    if running and not _unreachable(running):
        return running
    if address:
        raise InputError("--address auto: no Ray is running on this machine")
    if running:
        say(f"The Ray that ran at {running} does not answer, so this search starts its own")
    return None


def _unreachable(address: str) -> str | None:
    """Why no Ray answers there, or None if one does. Ray itself would try for minutes."""
    if "://" in address:
        return (
            "a search writes its run directory, so it must run on a node of the cluster. Start it "
            "with `ray job submit` or `ray exec`. On a node, leave the address out"
        )
    host, port = parse_address(address) or ("", "")
    if not (host and port.isdecimal() and int(port) < 2**16):
        return f"it has no port. {_FORM}"
    try:
        with socket.create_connection((host, int(port)), CONNECT_SECONDS) as connection:
            if not os.environ.get("RAY_USE_TLS"):
                connection.sendall(_HTTP2_HELLO)
                if connection.recv(4, socket.MSG_WAITALL)[3:] != _HTTP2_SETTINGS:
                    return f"another program listens there. {_FORM}"
    except (OSError, UnicodeError) as error:
        return f"{getattr(error, 'strerror', None) or error}. {_FORM}, or `local` for this machine"
    return None


def join(address: str, **options: Any) -> None:
    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        raise InputError(  # Ray would wait a minute for one.
            f"cannot join Ray at {address}: a search must run on a node of the cluster. Use "
            f"`ray exec` or `ray job submit`, or make this a node: ray start --address={address}"
        )
    try:
        with environment(RAY_gcs_server_port_wait_time_s="1"):  # One try, not twenty.
            ray.init(address, **options)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise InputError(f"cannot join Ray at {address}: {cause}") from None
