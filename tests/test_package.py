import importlib
import re
from pathlib import Path

import pytest

import raynas

SOURCE = Path(raynas.__file__).parent


@pytest.mark.parametrize("name", ["raynas", "searchspaces", "trials"])
def test_every_export_loads_and_is_in_the_docs(name):
    package = importlib.import_module(name)
    docs = "".join(page.read_text() for page in (SOURCE.parent / "docs").glob("*.md"))
    for export in package.__all__:
        assert getattr(package, export).__name__ == export
        assert re.search(rf"`@?{export}\b", docs), export


def test_only_the_command_line_imports_spaces_and_trials_and_only_the_runtime_starts_ray():
    def folders_with(pattern):
        files = [f for f in SOURCE.rglob("*.py") if re.search(pattern, f.read_text(), re.MULTILINE)]
        return {file.parent.name for file in files}

    assert folders_with(r"^\s*(from|import) (trials|searchspaces)\b") == {"cli"}
    assert folders_with(r"^\s*import ray$") == {"runtime"}
