import json
from pathlib import Path

import pytest
from ray import tune

from raynas import NSGA2, Bayes, Grid, InputError, Optuna, Random, Search
from searchspaces import macro
from trials import Lookup

CLEAN = "arch,accuracy,macs,note\n00000000,0.45,1200,small\n"
CLEAN += "01201201,0.915,34000,\n22222222,0.93,1500000,big\n"
ROWS = [("00000000", 0.45, 1200), ("01201201", 0.915, 34000), ("22222222", 0.93, 1500000)]


def run(text, space=None, out="run", costs=("macs", "params"), **arguments):
    Path("table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    arguments = {"strategy": Grid(), "maximize": "accuracy"} | arguments
    return Search(space or macro(), Lookup("table.csv", costs=costs), **arguments).run(
        out, inline=True
    )


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        "Results, by arch; March\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("arch,accuracy,macs", "ARCH,Accuracy,MACs"),
        CLEAN.replace("0.915", '"0,915"').replace("0.45", '"0,45"').replace("0.93", '"0,93"'),
        CLEAN.replace("1200", '"1,200"').replace("1500000", '"1,500,000"'),
        CLEAN.replace(",", ";")
        .replace(".", ",")
        .replace("1200", "1.200")
        .replace("34000", "34 000"),
        CLEAN.replace("0.915", "91.5%").replace("1500000", "1.5E+06"),
        CLEAN.replace("00000000", "'00000000").replace("01201201", '="01201201"'),
        CLEAN + "11111111,NA,5,\n",
        CLEAN + "Total,2.295,1535200,\n\n",
    ],
)
@pytest.mark.slow
def test_tables_as_spreadsheets_save_them(text):
    assert [(row["arch"], row["accuracy"], row["macs"]) for row in run(text).rows] == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "\n01201201,0.5,1,\n", "line 6: 01201201 is also on line 3"),
        ("Title\n" + CLEAN.replace("00000000", "0"), "line 3: .* has 1, not 8 digits"),
        (CLEAN.replace("22222222", "22222223"), "line 4: layer7: 3 is not one of"),
        (CLEAN.replace("0.93", "0.9.3"), "line 4: accuracy is '0.9.3', not a number"),
        (CLEAN.replace("1200", ""), "line 2: macs is '', not a number"),
        (CLEAN.replace("0.93", "0,93"), "line 4: 5 cells under a header of 4"),
        ("arch;accuracy\n00000000;1,234\n", "line 2: the comma of 1,234 in accuracy may mark"),
        (CLEAN.replace("note", "Accuracy"), "2 columns named accuracy"),
        (CLEAN.replace("arch", "network"), "no header with a column named arch"),
        (CLEAN.replace("accuracy", "accurracy"), "Did you mean 'accurracy'"),
        ("arch,accuracy\n", "has no rows under its header"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_table_is_reported_with_its_line(text, message):
    with pytest.raises(InputError, match=message):
        run(text)


@pytest.mark.parametrize("strategy", [Random(), Bayes(2), NSGA2(2), Optuna()], ids=repr)
@pytest.mark.slow
def test_a_candidate_missing_from_the_table_is_never_proposed(strategy):
    rows = run(CLEAN, strategy=strategy, first=["11111111"]).rows
    assert sorted(row["arch"] for row in rows) == [arch for arch, *_ in ROWS]


@pytest.mark.slow
def test_costs_are_known_and_other_columns_measured():
    known = run(CLEAN, at_most={"macs": 2000}).rows
    assert [(row["macs"], row["params"]) for row in known] == [
        (1200, macro().cost("0" * 8)["params"])
    ]
    measured = run(CLEAN, out="measured", costs=(), at_most={"macs": 2000}).rows
    assert [row["status"] for row in measured] == ["ok", "infeasible", "infeasible"]
    with pytest.raises(InputError, match="no numbers in a column 'latency'"):
        run(CLEAN, costs=["latency"])


def test_a_narrowed_space_takes_its_part_of_the_table():
    assert len(run(CLEAN, macro().only(layer0=["skip"])).rows) == 2


@pytest.mark.slow
def test_a_changed_table_is_refused():
    run(CLEAN)
    run(CLEAN.replace(",", ";"))
    with pytest.raises(InputError, match=r"data has changed \(the table\)"):
        run(CLEAN.replace("0.93", "0.94"))


@pytest.mark.slow
def test_a_run_and_its_csv_are_tables_of_their_choices():
    space = {
        "lr": tune.loguniform(1e-4, 1),
        "norm": tune.choice([True, False, None]),
        "widths": tune.choice([(8, 8), (16,)]),
        "tag": tune.choice(["007", "=a", 3]),
        "optimizer": tune.choice(
            [{"name": "adam", "v": 2}, {"name": "sgd", "m": tune.uniform(0, 1)}]
        ),
    }
    first = Search(
        space, lambda c: {"loss": c["lr"]}, strategy=Random(), minimize="loss", samples=30
    )
    rows = first.run("first", inline=True).rows
    for out, table in (("a", "first"), ("b", "first/results.csv")):
        again = Search(space, Lookup(table), strategy=Grid(), minimize="loss").run(out, inline=True)
        assert again.rows == rows


@pytest.mark.slow
def test_the_macro_json(tables):
    path = tables / "nas-bench-macro_cifar10.json"
    search = Search(macro(), Lookup(path), strategy=Grid(), maximize="accuracy")
    results, published = search.run("run", inline=True), json.loads(path.read_text())["22212220"]
    assert len(results.rows) == 6561
    assert results.best["accuracy"] == pytest.approx(0.9313, abs=5e-5)
    assert (results.best["macs"], results.best["params"]) == (
        published["flops"],
        published["params"],
    )
