"""Reading `activity.json`, in which a running search says what its workers do."""

import json
import time
from pathlib import Path
from typing import Any

STALE_SECONDS = 30


def activity(path: Path) -> dict[str, Any] | None:
    """With ages in place of times, as the browser's clock may differ from the run's."""
    try:
        content, now = json.loads(path.read_bytes()), time.time()
        workers = [
            {key: worker.get(key) for key in ("name", "node", "doing")}
            | {"seconds": max(round(now - (worker.get("since") or now)), 0)}
            for worker in content.get("workers") or ()
        ]
        age = round(now - content["time"])
    except (OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError):
        return None
    if content.get("phase") is None:
        return {"state": "ended"}
    if age > STALE_SECONDS:
        return {"state": "stale", "seconds": age}
    texts = {key: content.get(key) for key in ("phase", "progress", "waiting")}
    return {"state": "running", **texts, "workers": workers}
