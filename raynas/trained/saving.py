"""Giving each network that a user may want a snapshot, while its data and code are at hand."""

from pathlib import Path

from raynas.errors import InputError, gist
from raynas.networks.snapshot import Snapshot, base_of
from raynas.networks.weight_files import read_weights, write_weights
from raynas.spaces.tensors import is_correction
from raynas.storage.checkpoints import CheckpointStore
from raynas.storage.directory import RunDirectory
from raynas.storage.history import History
from raynas.system.progress import Bar, say
from raynas.tracking.fingerprint import digest
from raynas.trial import Job, NetworkEvaluator, Trial
from raynas.trial_result import TrialResult

FOLDER = "networks"


def snapshot_path(run: Path, finish: str | None, result: TrialResult) -> Path:
    event = result.to_event()
    fields = [event.get(key) for key in ("choices", "trial", "step", "checkpoint", "elapsed")]
    return run / FOLDER / f"{digest([finish, *fields])}.safetensors"


def save_networks(trial: Trial, job: Job, folder: RunDirectory, history: History) -> None:
    """Those of the search's front or, for the job of a `finish`, all of its finalists."""
    finish = job.finish
    checkpoints = CheckpointStore(folder.path, finish)
    missing = [
        result
        for result in _wanted(history.part(finish), every=bool(finish))
        if not snapshot_path(folder.path, finish, result).exists()
        and (checkpoints.path(result.checkpoint) or not trial.state_suffix)
    ]
    if not missing:
        return
    (folder.path / FOLDER).mkdir(exist_ok=True)
    try:
        evaluator = trial.restore(job)
        recorded = folder.about()["fingerprint"].get("weights", {})
        if not finish and evaluator.fingerprint().get("weights", {}).items() - recorded.items():
            raise InputError("the shared weights are not those that earned the scores")
        evaluator.start(job.gpu)
        with Bar("Saving networks") as bar:
            for done, result in enumerate(missing):
                bar.show(done / len(missing), f"{done}/{len(missing)}")
                path = snapshot_path(folder.path, finish, result)
                _save(trial, evaluator, result, path, checkpoints.path(result.checkpoint))
    except Exception as error:  # The user's network may raise anything, and the scores stand.
        say(f"warning: to export from this run will take its config and data: {gist(error)}")
    _delete_orphans(folder.path)


def _wanted(part: History, every: bool) -> list[TrialResult]:
    if part.goal is None:
        return []
    results = {id(row := r.row(part.goal)): (row, r) for r in part.evaluations}
    rows = [row for row, _ in results.values()]
    scored = [row for row in rows if row["status"] in ("ok", "infeasible")]
    if not every:  # Of rows that tie, the first is the one that is picked.
        kept = part.goal.worth_keeping(scored)[::-1]
        scored = list({repr([row[k] for k in part.goal.metrics]): row for row in kept}.values())
    scored += [
        row
        for row in rows
        if row.get("arch") in part.baselines and row["status"] == "ok" and row not in scored
    ]
    cut_off = [
        row for row in rows if row["status"] == "unfinished" and not part.goal.invalid_reason(row)
    ]
    return [results[id(row)][1] for row in (*scored, *part.goal.front(cut_off))]


def _save(
    trial: Trial,
    evaluator: NetworkEvaluator,
    result: TrialResult,
    path: Path,
    checkpoint: Path | None,
) -> None:
    network = evaluator.model(result.choices, checkpoint.read_bytes() if checkpoint else None)
    snapshot = Snapshot.of(
        network, evaluator.input_spec(), evaluator.input_notes(), trial.validation
    )
    if checkpoint and trial.state_suffix:
        snapshot.write(path, checkpoint, read_weights(checkpoint))
        return
    # A copy, as the file that the shared weights came from may be replaced or deleted.
    shared = {k: x.cpu() for k, x in evaluator.shared_weights().items() if not is_correction(k)}
    base = path.with_name(f"shared-{digest(shared)}.safetensors")
    if not base.exists():
        write_weights(base, shared, {})
    snapshot.write(path, base, shared)


def _delete_orphans(run: Path) -> None:
    """Snapshots whose checkpoint has been deleted."""
    for path in (run / FOLDER).glob("*.safetensors"):
        if (base := base_of(path)) and not (run / base).exists():
            path.unlink()
