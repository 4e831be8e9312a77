"""What noticing a changed image adds to a start, in a folder of 100,000 files: medians of five.

It is the time to look up every file's digest, keep copies on one side of the hold-out, and digest
the splits. The first start reads every file.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from trials import image_folder
from trials.data.images import folders, streamed


def start(folder, checks=True):
    started = time.perf_counter()
    data = image_folder(folder, size=32)
    if checks:
        assert data.identity
    return time.perf_counter() - started


def main(count=100_000):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        folder = Path(scratch, "images")
        for number in range(count):
            path = folder / str(number % 100) / f"{number}.ppm"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"P6 16 16 255 " + os.urandom(16 * 16 * 3))
        time.sleep(2)  # A file that has only just been written is read again at the next start.
        first = start(folder)
        later = statistics.median(start(folder) for _ in range(5))
        with (
            mock.patch.object(folders, "file_digests", lambda *_: torch.arange(count)),
            mock.patch.object(streamed.ImageFiles, "input_keys", lambda _: None),
        ):
            unchecked = statistics.median(start(folder, checks=False) for _ in range(5))
    print(f"first start{first:21.2f} s\nlater starts{later:20.2f} s")
    print(f"without the check{unchecked:15.2f} s\nthe check adds{later - unchecked:18.2f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
