import json
import math
from pathlib import Path

import numpy as np
import pytest

from raynas import Results
from raynas.audit import agreement
from raynas.audit.findings import Truth, findings
from raynas.audit.verdict import verdict

DIGITS = (Path(__file__).parents[2] / "examples/digits.py").read_text()
CONFIG = """
from digits import convnet
from raynas import Random, Search
from trials import Proxy, Subnet, Supernet, digits
search = Search(convnet(), {}, strategy=Random(), minimize="macs", samples=12, maximize="{}")
"""


@pytest.fixture
def searched(cli, write):
    def searched(trial, metric="accuracy"):
        write(DIGITS, "digits.py")
        assert cli("search", write(CONFIG.format(trial, metric)), "--inline").status == 0
        return "runs/config"

    return searched


def judged(scores, truth, macs, lower=(False, False)):
    archs, predictors = list(map(str, range(len(truth)))), {"x": list(scores), "macs": list(macs)}
    true = Truth("truth", lower[1], dict(zip(archs, truth, strict=True)), [])
    return findings(predictors, lower[0], true, False, True)


@pytest.mark.slow
def test_verdicts():
    size, skill, noise = np.random.default_rng(0).normal(size=(3, 60))
    truth, macs = size + skill, np.exp(size)
    assert judged(truth + noise / 5, truth, macs)["verdict"] == "good"
    assert judged(-truth, truth, macs, lower=(True, False))["verdict"] == "good"
    assert judged(noise, truth, macs)["verdict"] == "bad"
    assert judged(0 * noise, truth, macs)["verdict"] == "bad"
    by_size = judged(size, size + skill / 3, macs)  # A high tau, which MACs give for nothing.
    assert by_size["kendall"]["x"]["overall"]["value"] > 0.7
    assert by_size["verdict"] == "unclear"


@pytest.mark.parametrize(
    ("tau", "lead", "at_chance", "grade"),
    [
        ((0.55, 0, 1), (0.1, -0.4, 0.6), False, "unclear"),
        ((0.55, 0, 1), (0.1, -0.4, 0.6), True, "unclear"),
        ((0.1, -0.4, 0.6), (0, -0.4, 0.4), False, "unclear"),
        ((0.1, -0.4, 0.6), (0, -0.4, 0.4), True, "bad"),
        ((0.1, -0.05, 0.25), (0, -0.2, 0.2), False, "bad"),
        ((0.5, 0.4, 0.6), (-0.2, -0.3, -0.1), False, "bad"),
        ((0.5, 0.4, 0.6), (-0.2, -0.5, 0.1), False, "unclear"),
        ((0.65, 0.2, 0.9), (0.5, 0.1, 0.9), False, "unclear"),
        ((0.8, 0.7, 0.9), (0.1, -0.1, 0.3), False, "unclear"),
        ((0.8, 0.7, 0.9), (0.5, 0.3, 0.7), False, "good"),
        ((0.8, 0.7, 0.9), (0.5, 0.3, 0.7), True, "unclear"),
    ],
)
def test_a_verdict_holds_over_its_whole_interval(tau, lead, at_chance, grade):
    estimate = agreement.Estimate
    figures = {
        "x": {"overall": estimate(*tau), "like_cost": estimate(0.5, 0.2, 0.8)},
        "macs": {"lead": estimate(*lead), "like_cost": estimate(0.1, -0.3, 0.5)},
    }
    assert verdict(figures, at_chance)[0] == grade


def test_intervals_and_the_ceiling_against_normal_theory(monkeypatch):
    """For normal variables, tau is 2 / pi * arcsin(rho) (Greiner, 1909)."""
    monkeypatch.setattr(agreement, "RESAMPLES", 60)
    monkeypatch.setattr(agreement, "BANDS", 1)
    rng, tau, hits = np.random.default_rng(0), 2 / math.pi * math.asin(0.5**0.5), 0
    for _ in range(40):
        truth, noise = rng.normal(size=(2, 30))
        found = agreement.agreement({"x": truth + noise}, truth, truth)["x"]["overall"]
        hits += found.low <= tau <= found.high
        assert found.high - found.low < 0.7
    assert hits >= 34
    truth, first, second = rng.normal(size=(3, 2000))
    assert agreement.ceiling(truth, first - second)["kendall"] == pytest.approx(tau, abs=0.03)


@pytest.mark.slow
def test_an_audit_trains_once_and_leaves_the_search_alone(cli, searched, weights):
    run = searched(f"Subnet(digits(), weights='{weights}')")
    before, flags = Results.load(run).rows, ["--inline", "--epochs", 2, "--repeats", 2]
    assert "Give --epochs" in cli("audit", run).err
    done = cli("audit", run, "--networks", 8, *flags)
    assert all(word in done.out for word in ("Verdict:", "macs", "nwot", "ceiling of")), done.err
    first = json.loads(Path(run, "audit.json").read_text())
    assert first["ceiling"]["noise"] > 0
    done = cli("audit", run, "--networks", 9, "--json", *flags)
    assert "Going on from 8 results" in done.err
    assert json.loads(done.out)["points"]["truth"][:8] == first["points"]["truth"]
    assert Results.load(run).rows == before
    assert Path(run, "audit.png").exists()
    assert "Verdict:" in Path(run, "report.html").read_text()


@pytest.mark.slow
def test_an_untrained_super_net_gets_a_bad_verdict(cli, searched):
    run = searched("Subnet(digits(), weights=Supernet(0))")
    done = cli("audit", run, "--inline", "--epochs", 2, "--repeats", 0)
    assert "Verdict: bad" in done.out
    assert "for more epochs" in done.out


@pytest.mark.slow
def test_a_table_takes_the_place_of_training(cli, searched, write):
    run = searched("Proxy(digits(), 'snip')", "snip")
    lines = [f'"{row["arch"]}";{-row["snip"]}' for row in Results.load(run).rows]
    write("\n".join(["Arch;Test loss", *lines[1:]]), "true.csv")
    assert "--column: true.csv has no column 'snip'" in cli("audit", run, "--table", "true.csv").err
    done = cli("audit", run, "--table", "true.csv", "--column", "test_loss", "--json")
    assert json.loads(done.out)["kendall"]["snip"]["overall"]["value"] == pytest.approx(1)
    assert "Left out 1 networks" in done.err
    assert not list(Path(run).glob("audit/train*"))
    write("\n".join(["arch;snip", *lines[:3]]), "true.csv")
    assert "takes 8 networks or more" in cli("audit", run, "--table", "true.csv").err


@pytest.mark.slow
def test_the_published_super_net_is_worse_than_macs(cli, write, tables):
    write(f"""
        from raynas import Random, Search
        from searchspaces import nasbench201
        from trials import Lookup
        trial = Lookup("{tables}/nasbench201-oneshot.csv")
        search = Search(nasbench201(), trial, strategy=Random(), maximize="accuracy", samples=2000)
    """)
    cli("search", "config.py", "--inline")
    truth = "--table", tables / "nasbench201.csv", "--column", "cifar10_test"
    found = json.loads(cli("audit", "runs/config", *truth, "--json").out)
    for name, published in (("accuracy", 0.4841), ("macs", 0.5778)):
        interval = found["kendall"][name]["overall"]
        assert interval["low"] < published < interval["high"]
    assert (found["verdict"], "worse than their MACs" in found["summary"]) == ("bad", True)
