"""Going on after an edit: what has changed since a run's scores were made, and what follows."""

import json
from collections.abc import Mapping, Sequence

from raynas.engine.plan import Plan
from raynas.errors import InputError, listing, one_of
from raynas.storage.directory import FORMAT, RunDirectory
from raynas.storage.history import History
from raynas.storage.journal import Journal
from raynas.system.progress import say
from raynas.tracking.fingerprint import digest
from raynas.tracking.inputs import Inputs
from raynas.tracking.reads import Watcher
from raynas.trial import Fingerprint

WAYS_ON = ("keep", "rescore")
TRAINED = "their values"  # The digest of a super-net joins the fingerprint once it is trained.
SEARCH = "search"  # The name of the search's own record of inputs.

Changes = dict[str, list[str]]  # By subject: the names of the parts that differ.

_KEEP = '--changed keep     if that alters no score (in Python, changed="keep")'
_RESCORE = (
    "--changed rescore  to mark the old rows stale and measure again, the best first (in Python, "
    'changed="rescore")'
)
_UNEDITED = (
    "\nIf you edited nothing, a value differs at each start, as the time or an unseeded draw does"
)
_OLD_FORMAT = "format"
_SUBJECTS = {
    "space": "the space has",
    "trial": "the trial has",
    "settings": "the trial has",
    "data": "the data has",
    "weights": "the weights have",
    "inputs": "what the trial reads has",
}


def differences(old: Fingerprint, new: Fingerprint) -> Changes:
    found: Changes = {}
    for subject in dict.fromkeys([*new, *old]):
        before, after = old.get(subject, {}), new.get(subject, {})
        if subject == "only":  # A super-net serves any part of the space that it was trained on.
            names = [name for name in before if not _is_within(after.get(name), before[name])]
            subject, names = "weights", [f"{name} has options that they lack" for name in names]
        elif subject == "options":  # Options may come and go.
            names = [name for name in after if before.get(name, after[name]) != after[name]]
            subject = "space"
        else:
            names = [name for name in after | before if before.get(name) != after.get(name)]
            names = [name for name in names if name != TRAINED or name in after]
        if names:
            found[subject] = list(dict.fromkeys([*found.get(subject, ()), *names]))
    return found


def _is_within(options: str | None, trained: str) -> bool:
    return options is not None and all(x in json.loads(trained) for x in json.loads(options))


def since(
    folder: RunDirectory, fingerprint: Fingerprint, inputs: Inputs, finish: str | None = None
) -> Changes:
    """What differs from the search, or the `finish`, that is recorded in the folder."""
    about = folder.about()
    recorded = about.get("finishes", {}).get(finish, {}) if finish else about["fingerprint"]
    changes = differences(recorded, fingerprint)
    if about["format"] < FORMAT or not recorded:
        # Of format 1's digests, only those of the weights can be compared.
        if "weights" in recorded and "weights" in changes:
            return {"weights": changes["weights"]}
        return {_OLD_FORMAT: []}
    return changes | ({"inputs": changed} if (changed := inputs.changed()) else {})


def described(changes: Changes, run: str) -> str:
    if _OLD_FORMAT in changes:
        return (
            f"{run} was made by an earlier release, which recorded too little to rule out a change"
        )
    clauses = [f"{_SUBJECTS[subject]} changed ({listing(x, 5)})" for subject, x in changes.items()]
    return f"{' and '.join(clauses)} since {run} was made"


def refusal(changes: Changes, run: str) -> InputError:
    """Scores from other shared weights are other scores, so `keep` is no way on from there."""
    ways = [_RESCORE] if "weights" in changes else [_KEEP, _RESCORE]
    return InputError(
        f"{described(changes, run)}, so its scores may not hold. Undo that, or go on with"
        + "".join(f"\n  {way}" for way in ways)
        + (_UNEDITED if changes.keys() & {"trial", "data"} else "")
    )


def refuse_midway(names: list[str]) -> None:
    if names:
        raise InputError(
            f"{listing(names, 5)} changed while the search was running, so later scores may not "
            f"match earlier ones. Go on with\n  {_KEEP}\n  {_RESCORE}"
        )


def record_weights(folder: RunDirectory, trained: Fingerprint, has_scores: bool) -> None:
    """Record the digest of a super-net. It is an error if scores were made with another."""
    if not trained:
        return
    recorded = folder.about()["fingerprint"].get("weights", {}).get(TRAINED)
    if has_scores and recorded not in (None, trained["weights"][TRAINED]):
        # The next start must see a change too, or `rescore` would find nothing to do.
        folder.amend({"weights": {"their file": "replaced"}})
        raise refusal({"weights": [TRAINED]}, folder.name)
    folder.amend(trained)


class Review:
    """Compares a search with what its run directory records, and applies the user's decision.

    It raises if something has changed, there are scores to spoil, and the user has not decided.
    """

    def __init__(
        self, plan: Plan, folder: RunDirectory, history: History, decision: str | None
    ) -> None:
        if decision is not None:
            decision = one_of("changed", decision, WAYS_ON)
        self._plan, self._folder, self._history = plan, folder, history
        self.keeps = decision == "keep"
        self.inputs = plan.job.inputs(SEARCH)
        with Watcher(mentions=True) as self._watcher:
            self._fingerprint = plan.fingerprint()
        self._before = folder.about() if folder.has_begun else None
        self.changes = since(folder, self._fingerprint, self.inputs) if self._before else {}
        is_kept = self.keeps and "weights" not in self.changes
        self.scores_hold = self._before is not None and (is_kept or not self.changes)
        self.rescores = history.has_scores and not self.scores_hold
        # An earlier release's super-net or finalists would otherwise be trained again unasked.
        in_doubt = _OLD_FORMAT in self.changes and any(folder.path.rglob("*.safetensors"))
        if (self.rescores and decision != "rescore") or (in_doubt and not decision):
            raise refusal(self.changes, folder.name)
        self._decision = decision
        self.description = described(self.changes, folder.name)

    def mark_stale(self, journal: Journal) -> None:
        """If the user has asked to rescore, set the old results and their files aside."""
        if not self.rescores:
            return
        results, event = self._history.results, {"event": "stale"}
        count = sum(not result.stale for result in results)
        if (written := self._folder.path / "trials").exists():  # New trials would write over it.
            event["trials"] = f"trials-stale-{len(results)}"
            written.rename(self._folder.path / event["trials"])
        journal.write(event)
        journal.sync()
        for verdict in (self._folder.audit, self._folder.audit.with_suffix(".png")):
            verdict.unlink(missing_ok=True)
        say(f"{count:,} rows are stale, as {self.description}")

    def record(self) -> Fingerprint:
        """Bring the record of inputs up to date, and give the fingerprint to store."""
        fingerprint = dict(self._fingerprint)
        if self._before and self.scores_hold:
            old = self._before["fingerprint"]
            if self.changes:
                self._plan.trial.adopt(self._plan.job, old)
                self.inputs.accept()
                say(f"Keeping the scores, although {self.description}")
            elif self._decision == "rescore" and self._history.has_scores:
                say("Nothing has changed that could alter a score, so all rows stand")
            fingerprint = _merged(old, fingerprint)
        else:
            self.inputs.clear()
        self.inputs.add(self._watcher.take())
        return fingerprint

    def names_of(self, finishes: list[Plan]) -> list[str]:
        names: list[str] = []
        for finish in finishes:
            if (name := self.name_of(finish, names)) in names:
                raise InputError(
                    f"finish: trials {names.index(name) + 1} and {len(names) + 1} are the same. "
                    "List them from cheap to dear, as in [Train(data, 2), Train(data, 20)]",
                    argument="finish",
                )
            names.append(name)
        return names

    def name_of(self, finish: Plan, taken: Sequence[str] = ()) -> str:
        """The name under which a `finish` has results that still hold, or else a new one."""
        with Watcher(mentions=True) as watcher:
            fingerprint = finish.fingerprint()
        recorded = self._folder.about().get("finishes", {})
        name = self._unchanged(finish, fingerprint, recorded)
        name = name or self._kept(finish, fingerprint, recorded, taken)
        if name:
            fingerprint = _merged(recorded.get(name, {}), fingerprint)
        name = name or digest([fingerprint, sorted({*recorded, *self._history.finishes})])
        finish.job.inputs(name).add(watcher.take())
        self._folder.record_finish(name, fingerprint)
        return name

    def _unchanged(
        self, finish: Plan, fingerprint: Fingerprint, recorded: Mapping[str, Fingerprint]
    ) -> str | None:
        for name, old in recorded.items():
            if not (differences(old, fingerprint) or finish.job.inputs(name).changed()):
                return name
        return None

    def _kept(
        self,
        finish: Plan,
        fingerprint: Fingerprint,
        recorded: Mapping[str, Fingerprint],
        taken: Sequence[str],
    ) -> str | None:
        """The latest `finish` in its place, unless it has other settings, such as more epochs."""
        ladder, rung = self._history.ladder, finish.job.rung
        name = ladder[rung] if 0 <= rung < len(ladder) else self._history.latest_finish
        if not (self.keeps and name and name not in taken and self._history.part(name).is_current):
            return None
        old = recorded.get(name, {})  # Format 1 has no record.
        if old and {"weights", "settings"} & differences(old, fingerprint).keys():
            return None
        finish.trial.adopt(finish.job, old)
        finish.job.inputs(name).accept()
        return name


def _merged(old: Fingerprint, new: Fingerprint) -> Fingerprint:
    """The new fingerprint, with what only the old one knows."""
    merged = new | {"options": old.get("options", {}) | new["options"]}
    if "only" in old:
        merged["only"] = old["only"]
    if TRAINED in old.get("weights", {}):
        merged["weights"] = {TRAINED: old["weights"][TRAINED]} | new.get("weights", {})
    return merged
