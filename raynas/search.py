"""`Search`, which users write and run."""

import sys
from dataclasses import dataclass
from pathlib import Path

from raynas import config
from raynas.engine.spec import SearchSpec
from raynas.errors import InputError
from raynas.results import Results


@dataclass(frozen=True, eq=False)
class Search(SearchSpec):
    """A space, a trial that scores its candidates, and what to look for.

    The arguments are those of `SearchSpec`, and docs/search.md describes them.
    """

    def run(
        self,
        out: Path | str | None = None,
        address: str | None = None,
        inline: bool = False,
        *,
        changed: str | None = None,
        retry_failed: bool = False,
    ) -> Results:
        """Run the search, or go on with the one in `out` (default: `runs/<script name>`).

        It uses the Ray that the program has started, or joins `address` or the cluster that runs
        on this machine, and else starts its own. `inline` runs trials in this process, without Ray.

        After an edit that may alter scores, `changed` says how to go on: "keep" if it alters
        none, or "rescore". With `retry_failed`, failed candidates are tried again.
        """
        from raynas import runner

        if config.loading.get():
            raise InputError(
                "raynas runs a config's search itself. Remove search.run(), or put it under "
                '`if __name__ == "__main__":`'
            )
        script = getattr(sys.modules["__main__"], "__file__", "search")
        out = out or Path("runs", Path(script).stem)
        run = runner.run(self, out, address, inline, changed=changed, retry_failed=retry_failed)
        return Results(run.directory, run.history, self)
