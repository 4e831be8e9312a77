"""Scoring a refitted model's front and baselines on the test split, which has chosen nothing."""

from raynas.engine.plan import Plan
from raynas.errors import counted
from raynas.plain import metric_value
from raynas.storage.checkpoints import CheckpointStore
from raynas.storage.journal import Journal
from raynas.system.progress import Bar, say

_SCORED = ("ok", "infeasible")


def score_on_test(plan: Plan, journal: Journal) -> None:
    history, split = journal.history, plan.trial.test_split(plan.job)
    for row, result in enumerate(history.results):
        if result.tested not in ("", split):  # The test split has been changed or taken away.
            journal.write({"event": "tested", "row": row, "split": "", "metrics": {}})
    rows = history.rows()[: len(history.results)]
    front = set(map(id, plan.goal.front([row for row in rows if row["status"] == "ok"])))
    wanted = [
        place
        for place, row in enumerate(rows)
        if id(row) in front or (row.get("arch") in history.baselines and row["status"] in _SCORED)
        if history.results[place].tested != split
    ]
    if not wanted:
        return
    say(f"Scoring {counted(len(wanted), 'network')} on the test split")
    evaluator, checkpoints = plan.trial.restore(plan.job), CheckpointStore(plan.job.folder, None)
    evaluator.start(plan.job.gpu)
    with Bar("Testing") as bar:
        for done, place in enumerate(wanted):
            bar.show(done / len(wanted), f"{done}/{len(wanted)}")
            result = history.results[place]
            path = checkpoints.path(result.checkpoint)
            if path is None and plan.trial.state_suffix:  # Its weights were deleted to save disk.
                continue
            tested = evaluator.test(result.choices, path.read_bytes() if path else None)
            metrics = {f"test_{name}": metric_value(x) for name, x in tested.metrics.items()}
            event = {"event": "tested", "row": place, "split": split, "metrics": metrics}
            journal.write(event | ({"correct": tested.correct["valid"]} if tested.correct else {}))
