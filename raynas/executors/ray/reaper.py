"""A small process that outlives the driver, however that ends, and clears up its private Ray.

After a SIGKILL of the driver, Ray's agents and half-started workers would stay for minutes.
"""

import contextlib
import shutil
import signal
import sys

import psutil

MARK = "RAYNAS_PRIVATE_RAY"  # In the environment of that Ray's processes and of their children.


def marked(folder: str) -> list[psutil.Process]:
    processes = psutil.process_iter(["environ"])
    return [p for p in processes if (p.info["environ"] or {}).get(MARK) == folder]


def main(folder: str) -> None:
    if hasattr(signal, "pthread_sigmask"):  # Slurm and systemd send these to every process.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
    sys.stdin.read()  # It returns when the driver closes the pipe, or dies.
    for _ in range(50):  # One may be starting another meanwhile.
        if not (processes := marked(folder)):
            break
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.05)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
