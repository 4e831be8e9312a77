"""The script that starts each worker of a private Ray, in place of Ray's `setup_worker.py`.

A worker inherits the raylet's blocked signals, and a trial must be able to end its subprocesses.
"""

import os
import signal
import sys

RAYS_SCRIPT = "RAYNAS_SETUP_WORKER"  # This variable holds the path of Ray's own script.
HOME = "RAYNAS_HOME"  # And this one the user's home folder. Ray's daemons have a temporary one.
MODULES = "RAYNAS_PRELOAD"  # Those that a worker imports before it has a task.


def main() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, signal.SIGHUP})
    if home := os.environ.get(HOME):  # For every worker, such as the one that logs to W&B.
        os.environ["HOME"] = home
    script = os.environ.pop(RAYS_SCRIPT)
    options = sys.orig_argv[1 : -len(sys.argv)]
    arguments = sys.argv[1:]
    is_for_tune = not any(word.startswith("--serialized-runtime-env") for word in arguments)
    if is_for_tune and (modules := os.environ.get(MODULES)):
        arguments.append(f"--worker-preload-modules={modules}")
    os.execv(sys.executable, [sys.executable, *options, script, *arguments])


if __name__ == "__main__":
    main()
