"""The page as one file, with its style, its scripts and plotly.js inside."""

import functools
import importlib.metadata
import json
from pathlib import Path

from raynas.report.follower import Follower
from raynas.report.table import table
from raynas.report.view import View, view
from raynas.storage.directory import RunDirectory
from raynas.system.files import replacing

STATIC = Path(__file__).parent / "static"
SCRIPTS = ("text.js", "plots.js", "rows.js", "parallel.js", "runs.js", "picked.js", "page.js")


def page(shown: View | None) -> bytes:
    """Without a view, the page asks its server for one."""
    # Inside a script element, only "<" can end the data.
    data = json.dumps(shown, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    before, after = _template()
    return b"".join([before, data.encode(), after])


def write_report(folder: RunDirectory) -> None:
    history = Follower(folder.journal).read()
    content = page(view(folder, history) | {"table": table(history)})
    with replacing(folder.report) as draft:
        draft.write_bytes(content)


@functools.cache
def _template() -> list[bytes]:
    # Only the JavaScript of plotly is used, so its Python is never imported.
    plotly = importlib.metadata.distribution("plotly")
    library = Path(str(plotly.locate_file("plotly/package_data/plotly.min.js")))
    before, after = (STATIC / "page.html").read_bytes().split(b"@VIEW@")
    scripts = [library, *(STATIC / name for name in SCRIPTS)]
    code = b"".join(b"<script>%b</script>\n" % script.read_bytes() for script in scripts)
    style = (STATIC / "page.css").read_bytes()
    return [before.replace(b"@STYLE@", style), after.replace(b"@SCRIPTS@", code)]
