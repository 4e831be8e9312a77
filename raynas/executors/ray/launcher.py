"""The script that starts each worker of a private Ray, in place of Ray's `setup_worker.py`.

A worker inherits the raylet's blocked signals, and a trial must be able to end its subprocesses.
"""

import importlib.util
import os
import signal
import sys


def main() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, signal.SIGHUP})
    ray = importlib.util.find_spec("ray")  # Importing it would take a second.
    assert ray is not None and ray.origin is not None
    script = os.path.join(os.path.dirname(ray.origin), "_private", "workers", "setup_worker.py")
    options = sys.orig_argv[1 : -len(sys.argv)]
    os.execv(sys.executable, [sys.executable, *options, script, *sys.argv[1:]])


if __name__ == "__main__":
    main()
