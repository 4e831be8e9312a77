"""What an export leaves on the disk, and what it puts in the file beside the network."""

import os
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

from raynas.networks.export import export

SUFFIXES = [".pt", ".pt2", ".onnx"]


@pytest.mark.slow
def test_a_full_disk_gives_one_line_and_keeps_the_old_file():
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    names = [f"net{suffix}" for suffix in SUFFIXES]
    for name in names:
        Path(name).write_text("old")
    program = f"""
from raynas.cli import main
print([main(["export", "macro", "--arch", "00000000", "-o", name]) for name in {names}])
"""
    command = [sys.executable, "-B", "-c", program]
    done = subprocess.run(command, preexec_fn=small_disk, capture_output=True, text=True)
    assert done.stderr.splitlines() == [f"raynas: error: {name}: File too large" for name in names]
    assert done.stdout == "[1, 1, 1]\n"
    assert [path.read_text() for path in Path().iterdir()] == ["old"] * 3


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_folder_is_untouched_while_a_network_of_token_ids_is_checked(suffix):
    seen = []

    class Words(nn.Embedding):
        def forward(self, ids):
            if not torch.compiler.is_exporting():
                seen.extend(os.listdir())
            return super().forward(ids).mean(1)

    network, ids = Words(50, 4).eval(), torch.randint(50, (7, 5))
    forward, _ = export(network, ids, Path(f"net{suffix}"), {})
    assert seen == []
    assert torch.allclose(forward(ids), network.weight[ids].mean(1), atol=1e-6)


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_a_file_holds_none_of_the_examples(suffix):
    example, path = torch.randn(7, 16), Path(f"net{suffix}")
    export(nn.Linear(16, 2), example, path, {})
    with zipfile.ZipFile(path) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert example[0].numpy().tobytes() not in content


def test_an_export_of_a_private_onnx_file_is_private(cli):
    export(nn.Linear(4, 2).eval(), torch.randn(7, 4), Path("mine.onnx"), {})
    Path("mine.onnx").chmod(0o600)
    assert cli("export", "mine.onnx", "-o", "copy.pt").status == 0
    assert Path("copy.pt").stat().st_mode & 0o777 == 0o600
