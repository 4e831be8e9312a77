"""Store runs of a new format: `python tests/stored/make.py SCRATCH`. Old ones are never made again.

SCRATCH is a new folder to run in. Its path goes into the runs, so give one like /project.
"""

import contextlib
import shutil
import sys
from pathlib import Path
from unittest import mock

from raynas.cli import main
from raynas.storage.directory import FORMAT
from raynas.storage.journal import Journal

HERE = Path(__file__).resolve().parent
UNNEEDED = shutil.ignore_patterns("report.html", ".lock")  # The report has 5 MB.
# The kind of event, and the one of that kind after which Ctrl-C comes.
INTERRUPTED = {
    "supernet": ("step", 3),
    "asha": ("step", 11),
    "pbt": ("step", 14),
    "shrink": ("result", 4),
    "latency": ("measured", 1),
    "lookup": ("result", 4),
    "own": ("step", 8),
}


def interrupted(kind, count):
    write, written = Journal._append, []

    def counted(journal, event):
        write(journal, event)
        written.append(event["event"])
        if written.count(kind) == count:
            raise KeyboardInterrupt

    return mock.patch.object(Journal, "_append", counted)


if __name__ == "__main__":
    (scratch := Path(sys.argv[1])).mkdir()
    with contextlib.chdir(scratch):
        shutil.copy(HERE / "format1" / "lookup" / "table.csv", ".")
        for name, when in INTERRUPTED.items():
            if (HERE / f"format{FORMAT}" / name / "run.json").exists():
                continue
            shutil.copy(HERE / "format1" / name / "config.py", f"{name}.py")
            with interrupted(*when):
                assert main(["search", f"{name}.py", "--inline"]) == 130
            if name == "lookup":
                shutil.copy("table.csv", "runs/lookup")
        shutil.copytree("runs", HERE / f"format{FORMAT}", ignore=UNNEEDED, dirs_exist_ok=True)
