"""`Latency`: where and how a network is to run."""

import re
from dataclasses import dataclass
from pathlib import Path

from raynas.errors import InputError, one_of, require_number

RUNTIMES = ("onnxruntime", "torch")


@dataclass(frozen=True)
class Latency:
    """The milliseconds of one call of a network, as a value of `Search(costs=...)`.

    `table` is a CSV file from `raynas profile`. Without it, this machine is profiled.
    """

    runtime: str = "onnxruntime"
    threads: int = 1
    batch: int = 1
    device: str = "cpu"
    table: Path | str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "runtime", one_of("runtime", self.runtime, RUNTIMES))
        require_number("threads", self.threads, 1, most=1024, whole=True)
        require_number("batch", self.batch, 1, most=65536, whole=True)
        object.__setattr__(self, "device", str(self.device).lower())
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            raise InputError(
                f"device: {self.device!r} is not cpu, cuda or the like of cuda:1. For another "
                "machine, run `raynas profile` there and give its file as `table`",
                argument="device",
            )
        if not isinstance(self.table, Path | str | None):
            raise InputError("table: give the path of a CSV file", argument="table")
        if self.table is not None:  # It is read later, perhaps from another working directory.
            object.__setattr__(self, "table", Path(self.table).expanduser().absolute())

    @property
    def setting(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return f"{self.runtime}, {threads}, batch {self.batch}"

    @property
    def suffix(self) -> str:
        """The kind of exported file that this runtime runs."""
        return ".onnx" if self.runtime == "onnxruntime" else ".pt2"

    @property
    def options(self) -> list[str]:
        """The flags with which `raynas profile FILE` times a file in this way."""
        words = []
        for name in ("threads", "batch", "device"):
            if getattr(self, name) != getattr(Latency, name):
                words += [f"--{name}", str(getattr(self, name))]
        return words
