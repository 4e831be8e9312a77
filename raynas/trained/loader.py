"""Finding the network behind a row, and making sure that it is the one that was scored."""

import contextlib
import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from raynas.config import Config
from raynas.engine import changes
from raynas.engine.finish import finish_plan
from raynas.engine.plan import Plan
from raynas.engine.spec import SearchSpec, ladder_of, load_search
from raynas.errors import InputError, gist
from raynas.goal import Goal, Row
from raynas.networks import export, int8
from raynas.networks.aten_graph import Recorded
from raynas.networks.batch import Inputs, InputSpec
from raynas.networks.snapshot import Snapshot
from raynas.networks.weight_files import read_weights, to_bytes
from raynas.plain import to_text
from raynas.spaces.candidate import Arch
from raynas.storage.checkpoints import CheckpointStore
from raynas.storage.directory import RunDirectory
from raynas.storage.history import History
from raynas.storage.selection import Entry, entries
from raynas.system.progress import say
from raynas.trained.saving import snapshot_path
from raynas.trial import NetworkEvaluator
from raynas.trial_result import TrialResult

SAME_SCORE = 1e-3  # Relative. Other processors and batches move a loss by less.


@dataclass
class Network:
    module: nn.Module
    name: str
    row: Row  # Empty for a network of the super-net that the search never scored.
    is_finalist: bool
    spec: InputSpec
    example: Inputs  # Seven inputs: real ones if the data is at hand.
    notes: dict[str, str]
    evaluator: NetworkEvaluator | None  # None without the validation data that it was scored on.
    is_int8: bool = False  # Then `module` is the network that was quantised.
    int8_file: bytes | None = None  # The file that earned the row's score, if it is still there.


class NetworkLoader:
    """Gives the trained network of a row or a text form.

    It is built from the config if that still gives the network in its snapshot, and else from the
    snapshot's graph. Without a snapshot, the code must be unchanged or the network must earn its
    recorded loss again.
    """

    def __init__(self, run: RunDirectory, history: History, search: SearchSpec | None) -> None:
        self._run, self._history, self._search = run, history, search
        self._finishes: dict[int, Plan] = {}  # By the trial's place in the `finish`.
        self._evaluators: dict[Plan, NetworkEvaluator] = {}

    @cached_property
    def _loaded(self) -> Plan | InputError:
        try:
            config = self._run.saved_config()
            if self._search is None and config is None:
                raise InputError(
                    f"{self._run.name} was made by search.run(), so it holds no config. Give one: "
                    "--config FILE on the command line, or Results.load(path, search=search)"
                )
            search = self._search or _load(config)
            seed = self._run.about()["seed"]
            return Plan(search, self._run.path, seed, config=config.path if config else None)
        except InputError as error:
            return error
        except Exception as error:  # The user's code may raise anything, once it has been edited.
            return InputError(f"the config fails: {type(error).__name__}: {gist(error)}")

    @property
    def plan(self) -> Plan:
        if isinstance(self._loaded, InputError):
            raise self._loaded
        return self._loaded

    @property
    def has_plan(self) -> bool:
        return isinstance(self._loaded, Plan)

    def _plan_of(self, entry: Entry) -> Plan:
        if not entry.finish:
            return self.plan
        earlier = self._history.ladder[: max(len(ladder_of(self.plan.search)) - 1, 0)]
        rung = earlier.index(entry.finish) if entry.finish in earlier else -1
        if rung not in self._finishes:
            self._finishes[rung] = finish_plan(self.plan, rung=rung)
        return self._finishes[rung]

    def find(self, given: Arch) -> Network:
        """A row gives its own weights. Choices alone give a finalist's, where there is one."""
        every = entries(self._history)
        own = [entry for entry in every if _is_row(entry, given)]
        if own and self._has_weights(own[0]):
            return self._network(own[0])
        named = own[0].result.choices if own else self._named(given, every)
        fitting = self._fitting(named, every)
        for entry in fitting:
            if self._has_weights(entry) and (entry.finish or not own):
                if own:
                    say("The row's own weights were deleted; these are of its later training")
                return self._network(entry)
        for entry in self._fitting(named, every, stale=True):
            if not fitting and snapshot_path(self._run.path, entry.finish, entry.result).exists():
                say("warning: this network's row is stale: it was trained before an edit")
                return self._network(entry)
        plan = self.plan
        if plan.trial.state_suffix and plan.trial.keeps_weights:
            raise InputError(self._lost(given, own or fitting))
        return self._rebuilt(Entry(None, TrialResult({}, choices=dict(named)), {}))

    def own_model(self, given: Arch) -> nn.Module:
        """As `find`, but as an instance of the class that `shrink` was given."""
        network, space = self.find(given), self.plan.space
        if space.family is None or space.family.pretrained is None:
            raise InputError("own_model is for a space from shrink(...). Use `model` for this run")
        if isinstance(network.module, Recorded):
            raise InputError("own_model needs the config that built this network. Undo its edit")
        return space.family.pretrained.own_model(space.parse(network.name), network.module)

    def _named(self, given: Arch, every: list[Entry]) -> Mapping[str, object]:
        """The choices that a text names. A result's own text form needs no config."""
        try:
            return self.plan.space.named(given)
        except InputError:
            for entry in every:
                choices, arch = entry.result.choices, entry.result.arch
                in_arch = self._history.network_choices
                others = [f"{k}={to_text(x)}" for k, x in choices.items() if k not in in_arch]
                if given == ",".join(filter(None, [arch, *others])):
                    return dict(choices)
                if given == arch:
                    return {key: value for key, value in choices.items() if key in in_arch}
            raise

    def _fitting(
        self, named: Mapping[str, object], every: list[Entry], stale: bool = False
    ) -> list[Entry]:
        """The results that have those choices: the latest finalists first, and the best first."""
        order = [*reversed(self._history.finishes), None]
        latest = (self._history.finalists or {}).get("of")

        def rank(entry: Entry) -> tuple[object, ...]:
            goal = self._history.part(entry.finish).goal or Goal()
            losses = (math.inf,) if goal.invalid_reason(entry.row) else goal.losses(entry.row)
            place = -1 if latest and entry.finish == latest else order.index(entry.finish)
            return place, entry.row["status"] != "ok", losses

        return sorted(
            (
                entry
                for entry in every
                if named.items() <= entry.result.choices.items()
                and entry.row["status"] != "failed"
                and not entry.result.error
                and self._is_stale(entry) == stale
            ),
            key=rank,
        )

    def _is_stale(self, entry: Entry) -> bool:
        return entry.result.stale or not self._history.part(entry.finish).is_current

    def _checkpoint(self, entry: Entry) -> Path | None:
        return CheckpointStore(self._run.path, entry.finish).path(entry.result.checkpoint)

    def _has_weights(self, entry: Entry) -> bool:
        path = self._checkpoint(entry)
        if entry.result.checkpoint and (path or not self._is_int8(entry) or entry.result.step):
            return path is not None and (entry.finish is None or path.suffix == ".safetensors")
        if snapshot_path(self._run.path, entry.finish, entry.result).exists():
            return True
        trial = self._plan_of(entry).trial
        return trial.keeps_weights and not trial.state_suffix

    def _evaluator(self, entry: Entry) -> NetworkEvaluator:
        if (plan := self._plan_of(entry)) not in self._evaluators:
            self._evaluators[plan] = plan.trial.restore(plan.job)
        return self._evaluators[plan]

    def _network(self, entry: Entry) -> Network:
        path = snapshot_path(self._run.path, entry.finish, entry.result)
        if not path.exists():
            return self._rebuilt(entry)
        snapshot, evaluator, module = Snapshot.read(path), None, None
        cause = "its code gives other outputs than when it was trained"
        try:
            built = self._evaluator(entry)
            trial = self._plan_of(entry).trial
            evaluator = built if trial.validation == snapshot.validation else None
            module = built.model(entry.result.choices, to_bytes(snapshot.tensors))
            if not self._is_unchanged(module, entry, snapshot, evaluator is not None):
                module = None
        except Exception as error:  # The user's code may raise anything, once it has been edited.
            cause = gist(error)
        if module is None:
            if (module := snapshot.recorded()) is None:
                raise InputError(f"this network has no stored graph, so it needs its code: {cause}")
            say(f"This is the network as it was stored. The config does not build it: {cause}")
        example = evaluator.example(7) if evaluator else snapshot.spec.made_up(7)
        name, spec, notes = entry.result.arch or "", snapshot.spec, snapshot.notes
        network = Network(
            module, name, entry.row, bool(entry.finish), spec, example, notes, evaluator
        )
        return self._with_file(network, entry)

    def _is_int8(self, entry: Entry) -> bool:
        return self._history.is_int8(entry.result.choices)

    def _with_file(self, network: Network, entry: Entry) -> Network:
        network.is_int8, path = self._is_int8(entry), self._checkpoint(entry)
        if network.is_int8 and path:
            network.int8_file = int8.file_in(read_weights(path))
        return network

    def _is_unchanged(
        self, module: nn.Module, entry: Entry, snapshot: Snapshot, has_data: bool
    ) -> bool:
        """Made-up inputs miss an edit that only some values reach, such as a marker for missing."""
        if not snapshot.is_computed_by(module):
            return False
        if snapshot.graph and snapshot.has_graph_of(module):
            return True
        if not (snapshot.graph or self._changes(entry).keys() - {"data"}):
            return True
        return has_data and self._earns_its_score(entry, module)

    def _rebuilt(self, entry: Entry) -> Network:
        """From the config, its data, and the weights in the run directory."""
        evaluator, name = self._evaluator(entry), self.plan.space.format(entry.result.choices)
        module, changed = self._build(entry), self._changes(entry)
        scorer: NetworkEvaluator | None = evaluator
        if changed and not self._earns_its_score(entry, module):
            if entry.row.get("status") == "stale" or changed.keys() != {"data"}:
                raise InputError(
                    f"{changes.described(changed, self._run.name)}, and {name or 'the network'} "
                    "does not earn its recorded score. Undo that, take a member of the front, or "
                    "run the search again with --changed keep or --changed rescore"
                )
            say(f"warning: {changes.described(changed, self._run.name)}")
            scorer = None
        spec, example, notes = evaluator.input_spec(), evaluator.example(7), evaluator.input_notes()
        network = Network(module, name, entry.row, bool(entry.finish), spec, example, notes, scorer)
        return self._with_file(network, entry)

    def _build(self, entry: Entry) -> nn.Module:
        path = self._checkpoint(entry)
        state = path.read_bytes() if path else None
        return self._evaluator(entry).model(entry.result.choices, state)

    def _changes(self, entry: Entry) -> changes.Changes:
        about, plan = self._run.about(), self._plan_of(entry)
        if entry.row.get("status") == "stale":
            return {"trial": ["the row is stale"]}
        fingerprint = plan.fingerprint()
        for subject, parts in self._evaluator(entry).fingerprint().items():
            if not entry.finish and parts.keys() <= about["fingerprint"].get(subject, {}).keys():
                fingerprint[subject] = fingerprint[subject] | parts
        inputs = plan.job.inputs(entry.finish or changes.SEARCH)
        return changes.since(self._run, fingerprint, inputs, entry.finish)

    def _earns_its_score(self, entry: Entry, module: nn.Module) -> bool:
        """For a network without a whole score, other rows of the super-net are checked."""
        if entry.row.get("status", "pruned") == "pruned" and not entry.result.checkpoint:
            scored = [x for x in entries(self._history) if x.row["status"] == "ok" and not x.finish]
            return bool(scored) and all(
                self._earns_its_score(x, self._build(x)) for x in scored[:5]
            )
        forward: Any = module
        if self._is_int8(entry):  # Its score is that of its file.
            evaluator, calibration = self._evaluator(entry), self.plan.space.network.calibration
            assert calibration is not None
            signature = export.signature_of(module, evaluator.example(2), evaluator.input_spec())
            forward = export.one_by_one(calibration.quantiser.file(signature), signature)
        measured = self._evaluator(entry).measure(forward)
        loss, recorded = measured["loss"], entry.row.get("loss")
        return isinstance(recorded, float) and math.isclose(loss, recorded, rel_tol=SAME_SCORE)

    def _lost(self, given: Arch, found: list[Entry]) -> str:
        space = self.plan.space
        text = space.spell(found[0].result.choices if found else space.named(given))
        saved = self._run.saved_config() if self._run.config.is_file() else None
        config = (
            str(saved.path if saved.path.is_file() else self._run.config) if saved else "CONFIG"
        )
        command = shlex.join(["raynas", "train", config, "--out", self._run.name, "--arch", text])
        cause = "were deleted to save disk" if found else "were never trained to a score"
        return f"the weights of {text} {cause}. To train them: {command}"


def _is_row(entry: Entry, given: Arch) -> bool:
    """Statuses aside, as a finalist's depends on the limits that it is held against."""
    return isinstance(given, Mapping) and {**entry.row, "status": 0} == {**given, "status": 0}


def _load(config: Config | None) -> SearchSpec:
    assert config is not None
    try:
        with contextlib.chdir(config.cwd):
            return load_search(config)
    except InputError as error:
        if config.path.is_file():
            raise
        raise InputError(
            f"{error}\nThe run's project is not here. Put what its config needs into "
            f"{config.path.parent}, or give --config"
        ) from error
