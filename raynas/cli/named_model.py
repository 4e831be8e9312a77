"""The trained model that `raynas shrink` is given by name, and the code that loads it."""

import contextlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from raynas.errors import InputError, gist, suggestion
from raynas.system import extras
from raynas.system.progress import say


@dataclass
class NamedModel:
    imports: list[str]
    code: list[str]  # Lines that leave the model in the variable `model`.
    model: nn.Module
    tokenizer: str | None = None
    images: dict[str, Any] = field(default_factory=dict)  # `size`, `mean` and `std`, if known.


def named_model(name: str, for_images: bool) -> NamedModel:
    path, _, variable = name.rpartition(":")
    if name.lower().endswith(".py") or path.lower().endswith(".py"):
        return _of_file(Path(path or name).expanduser(), variable if path else "")
    if (folder := Path(name).expanduser()).is_dir():
        return _of_hugging_face(str(folder.resolve()), for_images)
    if folder.exists():
        raise InputError(
            f"{name} is a file, and weights alone do not make a model. Load them in a Python file, "
            "and give FILE.py:NAME"
        )
    library, _, bare = name.rpartition("/")
    if library == "timm" or (not library and _is_of_timm(bare)):
        return _of_timm(bare)
    extras.require("torchvision", "a model's name without a slash")
    from torchvision import models

    if library == "torchvision" or (not library and bare.lower() in models.list_models(models)):
        return _of_torchvision(bare.lower())
    return _of_hugging_face(name, for_images)


def _is_of_timm(name: str) -> bool:
    return bool(importlib.util.find_spec("timm") and importlib.import_module("timm").is_model(name))


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except ModuleNotFoundError as error:
        raise InputError(f"{name} needs the package {error.name}. Install it") from None
    except Exception as error:  # Each library and hub has errors of its own.
        raise InputError(
            f"{name} cannot be loaded: {gist(error).rstrip('. ')}. MODEL is a Hugging Face name or "
            "folder, a timm or torchvision name, or FILE.py:NAME, and a name needs the network or "
            "its library's cache"
        ) from None


def _loaded(name: str, imports: list[str], code: list[str]) -> NamedModel:
    """It runs the lines that the config will have. All that users gave is quoted in them."""
    say(f"Loading {name}")
    variables: dict[str, Any] = {}
    with _loading(name):
        exec("\n".join([*imports, *code]), variables)
    if not isinstance(model := variables["model"], nn.Module):
        raise InputError(f"{name} gives a {type(model).__name__}, not an nn.Module")
    return NamedModel(imports, code, model)


def _of_timm(name: str) -> NamedModel:
    found = _loaded(
        name, ["import timm"], [f"model = timm.create_model({name!r}, pretrained=True)"]
    )
    settings: Any = found.model.pretrained_cfg
    found.images = {"size": settings["input_size"][-1]} | {k: settings[k] for k in ("mean", "std")}
    return found


def _of_torchvision(name: str) -> NamedModel:
    from torchvision import models

    code = [f"model = torchvision.models.get_model({name!r}, weights='DEFAULT')"]
    found = _loaded(name, ["import torchvision"], code)
    steps = models.get_model_weights(name)["DEFAULT"].transforms()
    found.images = {"size": steps.crop_size[0], "mean": steps.mean, "std": steps.std}
    return found


def _of_hugging_face(name: str, for_images: bool) -> NamedModel:
    kind = f"AutoModelFor{'Image' if for_images else 'Sequence'}Classification"
    load = f"model = {kind}.from_pretrained(name, trust_remote_code=False, use_kernels=False)"
    found = _loaded(name, [f"from transformers import {kind}"], [f"name = {name!r}", load])
    found.tokenizer = "name"
    if for_images:
        from transformers import AutoImageProcessor

        with _loading(f"The image processor of {name}"):
            steps = AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
        sizes = steps.get("crop_size" if steps.get("do_center_crop") else "size") or {}
        mean, std = (steps["image_mean"], steps["image_std"]) if steps["do_normalize"] else (0, 1)
        size = sizes.get("height") or sizes.get("shortest_edge")
        found.images = {"size": size, "mean": mean, "std": std}
    return found


def _of_file(path: Path, variable: str) -> NamedModel:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    imports = ["import importlib", "import sys"]
    folder = f"sys.path.append({str(path.resolve().parent)!r})"
    module = f"importlib.import_module({path.stem!r})"
    variables: dict[str, Any] = {}
    with _loading(str(path)):
        exec("\n".join([*imports, folder, f"module = {module}"]), variables)
    if Path(getattr(variables["module"], "__file__", None) or "").resolve() != path.resolve():
        raise InputError(f"{path} is named like the installed module {path.stem}. Rename it")
    if variable not in (names := vars(variables["module"])) or not variable.isidentifier():
        wrong = f"{path} has no {variable!r}" if variable else f"add a name, as in {path}:NAME"
        raise InputError(f"{wrong}.{suggestion(variable, names)}")
    call = "()" if inspect.isroutine(names[variable]) or inspect.isclass(names[variable]) else ""
    found = _loaded(f"{path}:{variable}", imports, [folder, f"model = {module}.{variable}{call}"])
    if getattr(found.model, "name_or_path", None):
        found.tokenizer = "model.name_or_path"
    return found
