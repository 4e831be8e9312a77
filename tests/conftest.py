import gc
import os
import shutil
import sys
import textwrap
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from raynas.cli import main

if "PYTEST_XDIST_WORKER" in os.environ:  # Each has a core, and torch's idle threads spin.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

gc.set_threshold(100_000)  # With torch and Ray loaded, collections take a tenth of the time.

ROOT = Path(__file__).parent.parent
TEST_DATA = Path(os.environ.get("RAYNAS_TEST_DATA", ROOT.parent / "shared" / "data")).resolve()


def _missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def _needed(path, what):
    if not path.exists():
        _missing(f"{path} is missing: {what}")
    return path


@pytest.fixture(scope="session")
def tables():
    return _needed(TEST_DATA / "tables", "set RAYNAS_TEST_DATA to the folder of published tables")


@pytest.fixture(scope="session")
def photographs():
    """38 files of ImageNet, each of another class, in the order of their labels."""
    folder = _needed(TEST_DATA / "images" / "imagenet-jpeg", "set RAYNAS_TEST_DATA")
    return sorted(folder.iterdir())


@pytest.fixture(scope="session")
def cifar_folder(tmp_path_factory):
    """20 JPEG files of each CIFAR-10 class under `train/`, and as many under `test/`."""
    folder = tmp_path_factory.mktemp("cifar")
    packed = _needed(TEST_DATA / "images" / "cifar10-jpeg.zip", "set RAYNAS_TEST_DATA")
    with zipfile.ZipFile(packed) as archive:
        archive.extractall(folder, [n for n in archive.namelist() if int(Path(n).stem) < 20])
    return folder


@pytest.fixture(scope="session")
def dali():
    try:
        import nvidia.dali  # noqa: F401
    except ImportError:
        _missing("DALI is missing: it runs on Linux, after pip install -e '.[dali]'")


@pytest.fixture(params=["torchvision", "dali"])
def loader(request):
    if request.param == "dali":
        request.getfixturevalue("dali")
    return request.param


@pytest.fixture(scope="session")
def resnet18():
    from huggingface_hub import try_to_load_from_cache
    from safetensors.torch import load_file
    from torchvision import models

    path = try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors")
    if not isinstance(path, str):
        _missing("timm/resnet18.a1_in1k is missing: run `make pretrained`")
    network = models.resnet18()
    network.load_state_dict(load_file(path))
    return network.eval()


@pytest.fixture(scope="session")
def distilbert():
    """The folder of DistilBERT, as fine-tuned on SST-2."""
    from huggingface_hub import try_to_load_from_cache

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    path = try_to_load_from_cache(name, "model.safetensors")
    if not isinstance(path, str):
        _missing(f"{name} is missing: run `make pretrained`")
    return Path(path).parent


@pytest.fixture(scope="session")
def sst2():
    return _needed(TEST_DATA / "text" / "sst2", "set RAYNAS_TEST_DATA")


@pytest.fixture(scope="session")
def tokenizer():
    """BERT's, with the words w0 to w89, and good and bad."""
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    words += [f"w{number}" for number in range(90)]
    return BertTokenizer({word: place for place, word in enumerate(words)})


@pytest.fixture(scope="session")
def tiny():
    """Makes a classifier from transformers with two layers of four heads, and random weights."""
    import torch
    import transformers

    own = {
        "distilbert": {"hidden_dim": 64},
        "gpt2": {"n_inner": 64, "bos_token_id": 1, "eos_token_id": 2},
        "llama": {"num_key_value_heads": 2},
        "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
        "modernbert": {f"{name}_token_id": 1 for name in ("cls", "sep", "bos", "eos")},
    }

    def tiny(kind, task="Sequence", **settings):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        sizes |= {"intermediate_size": 64, "initializer_range": 0.2, **own.get(kind, {})}
        if task == "Image":
            sizes |= {"image_size": 16, "patch_size": 4}
        else:
            sizes |= {"vocab_size": 97, "pad_token_id": 0}
        config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
        maker = getattr(transformers, f"AutoModelFor{task}Classification")
        attention = {k: x for k, x in settings.items() if k == "attn_implementation"}
        return maker.from_config(config, **attention).eval()

    return tiny


@pytest.fixture(scope="session")
def fashion_folder():
    from trials.data.datasets import DEBIAN_FASHION_MNIST

    return _needed(DEBIAN_FASHION_MNIST, "install Debian's dataset-fashion-mnist")


@pytest.fixture(scope="session")
def chromium():
    """The paths of the browser and of its driver."""
    paths = shutil.which("chromium"), shutil.which("chromedriver")
    if not all(paths):
        _missing("Chromium is missing: install Debian's chromium and chromium-driver")
    return paths


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """Each test has a project folder, with no other test's runs or modules in sight."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for report in list(folder.rglob("report.html")):  # Hundreds of runs leave 5 MB each.
        report.unlink()
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
            del sys.modules[name]


@pytest.fixture
def write():
    def write(text, name="config.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(textwrap.dedent(text).lstrip("\n"))
        return name

    return write


@pytest.fixture
def cli(capsys):
    """The command line, in this process."""

    def cli(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return cli


@pytest.fixture(scope="session")
def convnet():
    """The space of the digits example."""
    import runpy

    return runpy.run_path(str(ROOT / "examples" / "digits.py"))["convnet"]


@pytest.fixture(scope="session")
def data():
    from trials import digits

    return digits()


@pytest.fixture(scope="session")
def weights(tmp_path_factory, convnet, data):
    """The file of a briefly trained super-net of `convnet`."""
    from raynas import Search, runner
    from trials import Subnet, Supernet

    search = Search(convnet(), Subnet(data, weights=Supernet(epochs=20)), maximize="accuracy")
    return runner.train(search, tmp_path_factory.mktemp("trained") / "run")
