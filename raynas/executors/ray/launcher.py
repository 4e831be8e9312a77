"""The script that starts each worker of a private Ray, in place of Ray's `setup_worker.py`.

A worker inherits the raylet's blocked signals, and a trial must be able to end its subprocesses.
"""

import os
import signal
import sys

RAYS_SCRIPT = "RAYNAS_SETUP_WORKER"  # This variable holds the path of Ray's own script.


def main() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, signal.SIGHUP})
    script = os.environ.pop(RAYS_SCRIPT)
    options = sys.orig_argv[1 : -len(sys.argv)]
    os.execv(sys.executable, [sys.executable, *options, script, *sys.argv[1:]])


if __name__ == "__main__":
    main()
