import os
import sys

from raynas.cli import run

if sys.path[0] == os.getcwd():  # `python -m` puts it first, where a trials.py would hide ours.
    sys.path.append(sys.path.pop(0))

raise SystemExit(run())
