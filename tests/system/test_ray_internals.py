"""Ray's private names are in two files, and the installed Ray still has and uses each."""

import ast
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest
import ray

import raynas

ROOT, RAY = Path(raynas.__file__).parent.parent, Path(ray.__file__).parent
INTERNALS = [ROOT / "raynas/system/ray_internals.py", ROOT / "raynas/system/tune_internals.py"]
OTHERS = [
    file
    for package in ("raynas", "searchspaces", "trials")
    for file in sorted((ROOT / package).rglob("*.py"))
    if file not in INTERNALS
]
# Each file of Ray, with the names that it must define. Imported names are checked by importing.
DEFINED = {
    "_private/accelerators/nvidia_gpu.py": (
        "get_current_process_visible_accelerator_ids get_current_node_num_accelerators"
    ),
    "_private/node.py": (
        "_ray_params start_raylet webui_url node_id get_session_dir_path start_monitor "
        "start_log_monitor start_api_server"
    ),
    "_private/parameter.py": (
        "setup_worker_path metrics_agent_port metrics_export_port dashboard_agent_listen_port "
        "runtime_env_agent_port"
    ),
    "_private/ray_constants.py": "ENABLE_RAY_CLUSTER",
    "_private/services.py": "get_node ConsolePopen",
    "_private/utils.py": "set_sigterm_handler",
    "_private/worker.py": "_temp_dir",
    "actor.py": "_actor_id",
    "train/_internal/checkpoint_manager.py": "_latest_checkpoint_result",
    "train/_internal/session.py": "_session",
    "tune/execution/class_cache.py": "DEFAULT_ENV_VARS ENV_VARS_TO_PROPAGATE",
    "tune/execution/tune_controller.py": "_tune_controller _actor_cache _schedule_trial_save",
    "tune/registry.py": "to_flush references",
    "tune/schedulers/async_hyperband.py": "_mode _time_attr _max_t",
    "tune/schedulers/hyperband.py": "_mode _time_attr _trial_info finished",
    "tune/schedulers/median_stopping_rule.py": "_mode _time_attr",
    "tune/schedulers/pb2.py": "_hyperparam_bounds",
    "tune/schedulers/pbt.py": (
        "_mode _time_attr _hyperparam_mutations _log_config _synch _trial_state _quantiles "
        "_get_new_config _next_perturbation_sync last_checkpoint last_result last_train_time "
        "last_perturbation_time"
    ),
    "tune/trainable/trainable.py": "_setup_logdir",
    "tune/trainable/util.py": "_resources parameter_registry prefix keys trainable",
    "tune/utils/object_cache.py": "increase_max",
}
# What raynas overrides, replaces, sets or imitates, by the file of Ray that must call or read it.
USED = {
    "_private/node.py": (
        "start_raylet get_node setup_worker_path metrics_agent_port metrics_export_port "
        "dashboard_agent_listen_port runtime_env_agent_port start_monitor start_log_monitor "
        "start_api_server"
    ),
    "tune/execution/class_cache.py": "DEFAULT_ENV_VARS ENV_VARS_TO_PROPAGATE",
    "_private/services.py": "ConsolePopen ENABLE_RAY_CLUSTER",
    "_private/worker.py": "set_sigterm_handler _post_init_hooks _temp_dir",
    "train/_internal/session.py": "_session",
    "tune/registry.py": "to_flush",
    "tune/schedulers/pbt.py": (
        "_quantiles _get_new_config _schedule_trial_save _log_config _next_perturbation_sync "
        "last_perturbation_time last_train_time"
    ),
    "tune/trainable/trainable.py": "_setup_logdir get_node_ip_address",
}
WRITTEN = {"tune/schedulers/pbt.py": "_latest_checkpoint_result"}  # By Ray, on raynas's imitation.


@functools.cache
def nodes(source):
    return list(ast.walk(ast.parse(source)))


def names(source, context):
    """The variables and attributes that the source reads (`ast.Load`) or defines (`ast.Store`)."""
    found = set()
    for node in nodes(source):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, context):
            found.add(node.id if isinstance(node, ast.Name) else node.attr)
        elif context is ast.Store and isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.add(node.name)
        elif context is ast.Store and isinstance(node, ast.arg):
            found.add(node.arg)
    return found


def private(words):
    return {word for word in words if re.fullmatch(r"_[A-Za-z]\w*", word)}


def imports_of_ray(source):
    for node in nodes(source):
        if isinstance(node, ast.Import | ast.ImportFrom):
            parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            dotted = (parent + alias.name for alias in node.names)
            yield from (name for name in dotted if name.split(".")[0] == "ray")


def private_members(source):
    """Private attributes and keywords, also where `getattr` and its like are given them as text."""
    found = set()
    for node in nodes(source):
        if isinstance(node, ast.Attribute):
            found.add(node.attr)
        elif isinstance(node, ast.Call):
            found |= {keyword.arg or "" for keyword in node.keywords}
            if getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr", "patched"):
                found.add(str(getattr(node.args[1], "value", "")))
    return private(found)


def violations(source, handles_rays_objects):
    found = set(re.findall(r"\bray(?:\.\w+)*\._[A-Za-z]\w*", source))
    found |= {name for name in imports_of_ray(source) if private(name.split("."))}
    if handles_rays_objects or any(imports_of_ray(source)):
        own = {
            node.name if isinstance(node, ast.FunctionDef) else node.attr
            for node in nodes(source)
            if isinstance(node, ast.FunctionDef)
            or (isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self")
        }
        found |= private_members(source) - own - {"_exit"}  # Of `os`.
    return found


def test_no_other_file_names_a_private_part_of_ray():
    folders = {"executors", "schedulers", "trainables"}
    found = {
        str(file): violations(file.read_text(), bool(folders & set(file.relative_to(ROOT).parts)))
        for file in OTHERS
    }
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from ray._private import services",
        "from ray import _raylet",
        "sys.modules['ray.train._internal.session']",
        "scheduler._max_t",
        "scheduler._log_config = False",
        "getattr(scheduler, '_mode', None)",
        "ray.init(_temp_dir=folder)",
    ],
)
def test_a_private_name_is_noticed(source):
    assert violations(source, handles_rays_objects=True)


def test_no_subclass_uses_or_overrides_a_private_member_of_rays_class():
    def members(kind):
        return private_members(inspect.getsource(kind)) | private(vars(kind))

    checked = set()
    for file in OTHERS:
        if re.search(r"^(from|import) ray\b", file.read_text(), re.MULTILINE):
            name = ".".join(file.relative_to(ROOT).with_suffix("").parts)
            for kind in vars(importlib.import_module(name)).values():
                if isinstance(kind, type) and kind.__module__ == name:
                    for base in kind.__mro__:
                        if base.__module__.startswith("ray."):
                            assert members(kind) & members(base) <= {"_abc_impl"}, kind
                            checked.add(kind.__name__)
    assert {"PBT", "TuneSearcher", "BatchWorker"} <= checked


def test_the_tables_list_every_private_name():
    listed = set(" ".join(DEFINED.values()).split())
    overridden = set(" ".join([*USED.values(), *WRITTEN.values()]).split())
    for file in INTERNALS:
        source = file.read_text()
        assert private_members(source) <= listed
        functions = (node.name for node in nodes(source) if isinstance(node, ast.FunctionDef))
        assert private(functions) <= overridden & listed


def test_each_import_exists():
    imported = [name for file in INTERNALS for name in imports_of_ray(file.read_text())]
    assert "ray._raylet.persist_port" in imported
    for name in imported:
        module, _, member = name.rpartition(".")
        if not (module and hasattr(importlib.import_module(module), member)):
            importlib.import_module(name)


@pytest.mark.parametrize(
    ("table", "context"),
    [(DEFINED, ast.Store), (USED, ast.Load), (WRITTEN, ast.Store)],
    ids=["defined", "used", "written"],
)
def test_ray_still_defines_and_uses_each_name(table, context):
    for file, wanted in table.items():
        missing = set(wanted.split()) - names((RAY / file).read_text(), context)
        assert not missing, file


def test_ray_still_has_the_flags_that_are_rewritten():
    services = (RAY / "_private/services.py").read_text()
    assert "--dashboard_agent_command=" in services and "--num_prestart_python_workers=" in services
    assert "--worker-preload-modules" in (RAY / "_private/workers/default_worker.py").read_text()
