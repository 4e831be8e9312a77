"""Finding a super-net that is trained already, in this run directory or in one beside it."""

import json
import shutil
import uuid
from pathlib import Path

from torch import Tensor

from raynas.engine.changes import SEARCH, differences
from raynas.networks.weight_files import read_notes, read_weights, write_weights
from raynas.system.files import replacing
from raynas.system.progress import say
from raynas.tracking import reads
from raynas.tracking.fingerprint import digest
from raynas.tracking.inputs import Inputs
from raynas.trial import Fingerprint, Job


class SupernetStore:
    """A file's notes hold the fingerprint of its training, and name the record of its inputs.

    It is used again only if both are unchanged.
    """

    def __init__(self, path: Path, fingerprint: Fingerprint, job: Job) -> None:
        self.path, self._fingerprint, self._job = path, fingerprint, job
        self._name = uuid.uuid4().hex[:16]  # Of this training, if it starts from the beginning.

    @property
    def checkpoint(self) -> Path:
        return self.path.with_name(f"checkpoint-{self._name}.safetensors")

    def notes(self, epochs: int) -> dict[str, str]:
        fingerprint = json.dumps(self._fingerprint)
        return {"fingerprint": fingerprint, "inputs": self._name, "epochs": str(epochs)}

    def find(self) -> Path | None:
        folder, pattern = self.path.parent, f"{self.path.stem}*.safetensors"
        if self._matches(self.path, exactly=False):
            return self.path
        others = [*sorted(folder.glob(pattern)), *sorted(folder.parent.glob(f"*/{pattern}"))]
        return next((path for path in dict.fromkeys(others) if self._matches(path)), None)

    def fetch(self) -> bool:
        """Put finished weights in their place, and say whether there were any."""
        found = self.find()
        if found != self.path and self.path.exists():  # It may have taken days.
            name = read_notes(self.path).get("inputs") or self._name
            kept = self.path.replace(self.path.with_stem(f"{self.path.stem}-{name}"))
            say(f"The super-net that was here is of other settings, code or data. It is now {kept}")
        if found is None:
            return False
        say(f"Using the super-net in {found}")
        if found != self.path:
            theirs = self._inputs_of(found).path
            for source, target in (
                (theirs, self.path.parent / "inputs" / theirs.name),
                (found, self.path),
            ):
                target.parent.mkdir(exist_ok=True)
                with replacing(target, like=source) as draft:
                    shutil.copyfile(source, draft)
        return True

    def resume(self) -> tuple[int, dict[str, Tensor]]:
        """The epochs that an interrupted training has done, and its tensors."""
        found = next(filter(self._matches, self._checkpoints()), None)
        notes = read_notes(found) if found else {}
        self._name = notes.get("inputs", self._name)
        self.inputs = self._job.inputs(self._name)
        named = self._job.inputs(SEARCH).as_reads()  # Its data may be read by code in C.
        self.inputs.add({key: x for key, x in named.items() if key[0] == "named"})
        self.inputs.add(reads.Watcher().take())  # The modules and packages that are loaded.
        return (int(notes["epochs"]), read_weights(found)) if found else (0, {})

    def repeat_reads(self) -> None:
        """Scores on these weights depend on all that their training has read."""
        reads.repeat(self._inputs_of(self.path).as_reads())

    def adopt(self, before: Fingerprint) -> None:
        """Label this run's files as unchanged, if they were trained under that fingerprint."""
        slots = self._job.space.network.trace.layout.slots
        for path in filter(Path.exists, (self.path, *self._checkpoints())):
            notes = read_notes(path)
            own = json.loads(notes.get("fingerprint", "{}"))
            only = own.pop("only", self._fingerprint["only"])
            if own and any(own[k].items() - before.get(k, {}).items() for k in own):
                continue
            if not own and not self._is_format_1_of(before, notes.get("identity", path.stem)):
                continue
            tensors = read_weights(path)
            if all(k in tensors and slot.fits_in(tensors[k].shape) for k, slot in slots.items()):
                name = notes.get("inputs") or uuid.uuid4().hex[:16]
                inputs = self._job.inputs(name)
                inputs.accept()
                inputs.add(reads.Watcher().take())
                notes |= {"fingerprint": json.dumps(self._fingerprint | {"only": only})}
                write_weights(path, tensors, notes | {"inputs": name})
                if path != self.path:
                    path.replace(path.with_name(f"checkpoint-{name}.safetensors"))

    def _is_format_1_of(self, before: Fingerprint, label: str) -> bool:
        """Format 1 labelled a file with one digest, of these parts of its run's fingerprint."""
        family = self._job.space.network
        if not family.pretrained and any(x.parts for x in family.trace.layout.slots.values()):
            return False  # It sliced fused tensors as a whole. `shrink` did not slice them.
        space = {
            k: x for k, x in before.get("space", {}).items() if k in self._fingerprint["space"]
        }
        data = [before.get("data", {}).get(part) for part in ("training examples", "loss")]
        return label.endswith(digest([self._fingerprint["weights"], space, data]))

    def _checkpoints(self) -> list[Path]:
        return sorted(self.path.parent.glob("checkpoint-*.safetensors"))

    def _inputs_of(self, path: Path) -> Inputs:
        return self._job.inputs(Path(read_notes(path).get("inputs", "")).name, path.parent)

    def _matches(self, path: Path, exactly: bool = True) -> bool:
        """Not `exactly`, it may have been trained on more of the space than `only` now leaves."""
        try:
            theirs = json.loads(read_notes(path)["fingerprint"])
        except (KeyError, ValueError):
            return False
        if theirs != self._fingerprint and (exactly or differences(theirs, self._fingerprint)):
            return False
        inputs = self._inputs_of(path)
        return inputs.path.exists() and not inputs.changed()
