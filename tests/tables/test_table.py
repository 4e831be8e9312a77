import json
import random
from pathlib import Path

import pytest

from raynas import Grid, InputError, Search
from raynas.tables.table import _number, _plain_numbers
from searchspaces import macro
from trials import Lookup

FIRST = "|avg_pool_3x3~0|+|nor_conv_1x1~0|skip_connect~1|+|nor_conv_1x1~0|skip_connect~1|skip_connect~2|"  # noqa: E501
CLEAN = """arch,accuracy,macs
00000000,0.45,1200
01201201,0.915,34000
11111111,0.9,50000
22222222,0.93,1500000
"""


@pytest.fixture
def table(cli):
    def table(*arguments):
        done = cli("table", *arguments, "--json")
        assert done.status == 0, done.err
        return json.loads(done.out)

    return table


def test_the_published_bests(table, tables):
    cells = tables / "nasbench201.csv"
    assert round(table("top", cells, "--maximize", "cifar10_test")[0]["cifar10_test"], 2) == 94.37
    (best,) = table("top", cells, "--by", "CIFAR10 test", "--without", "skip", "-n", 1)
    assert (best["index"], round(best["cifar10_test"], 2)) == (5721, 93.98)
    assert table("top", tables / "nas-bench-macro_cifar10.json")[0]["arch"] == "22212220"


def test_filters_and_directions(table, write):
    name = write(CLEAN, "t.csv")

    def archs(*flags):
        return [row["arch"] for row in table("top", name, *flags)]

    assert archs("--minimize", "macs", "--at-least", "accuracy=0.91") == ["01201201", "22222222"]
    assert archs("--at-most", "MACs=50k", "--with", "1") == ["01201201", "11111111"]


@pytest.mark.parametrize(
    "arch", [FIRST, f' "{FIRST.upper()}"', "(4, 2, 1, 2, 1, 1)", "4,2,1,2,1,1", 0]
)
def test_a_row_by_text_tuple_or_index(table, tables, arch):
    row = table("get", tables / "nasbench201.csv", arch)
    assert (row["index"], row["arch"], row["params"]) == (0, FIRST, 129_306)


def test_the_published_correlations(cli, table, tables):
    pair = tables / "nasbench201-oneshot.csv", tables / "nasbench201.csv"
    found = table("correlate", *pair, "--x", "accuracy", "--y", "cifar10_test", "--plot", "p.png")
    figures = [round(found[name], 4) for name in ("kendall", "spearman", "pearson")]
    assert figures == [0.4841, 0.6764, 0.4990]
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    assert (
        "0.5778" in cli("table", "correlate", pair[1], pair[1], "--x=macs", "--y=cifar10_test").out
    )


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n\r\n"),
        "\ufeffMy results\n\n" + CLEAN.upper().replace(",", "\t"),
        CLEAN.replace("1500000", '"1,500,000"').replace("0.93", "93%"),
    ],
)
def test_every_command_takes_a_spreadsheets_file(table, write, saved):
    clean, other = write(CLEAN, "a.csv"), write(saved, "b.csv")
    for command in (["top"], ["get", "22222222"], ["correlate", clean]):
        found, wanted = (table(command[0], name, *command[1:]) for name in (other, clean))
        assert json.dumps(found).lower() == json.dumps(wanted)


def test_missing_values_are_counted_and_lost_zeros_still_match(table, write):
    other = CLEAN.replace("0.9,", "n/a,").replace("00000000", "0").replace("01201201", "1201201")
    accuracy, macs = table("correlate", write(CLEAN, "a.csv"), write(other, "b.csv"))
    assert (accuracy["compared"], accuracy["missing"], accuracy["kendall"]) == (3, 1, 1)
    assert (macs["compared"], macs["missing"]) == (4, 0)
    assert table("get", "b.csv", "01201201")["macs"] == 34000


@pytest.mark.parametrize(
    ("other", "arguments", "message"),
    [
        ("arch,accuracy\n8:8,1\n", "correlate a.csv b.csv", "no architecture in common"),
        ("arch,x\n00000000,1\n", "correlate a.csv b.csv", "share no column"),
        (CLEAN, "correlate a.csv b.csv --x acuracy", "Did you mean 'accuracy'"),
        (CLEAN + "11111111,0.1,1\n", "correlate a.csv b.csv", "line 6: 11111111 is also on line 4"),
        (CLEAN.replace("0.45", "low"), "top b.csv", "line 2: accuracy is 'low', not a number"),
        (
            "arch,accuracy\n00000000,1\n11111111,1\n22222222,1\n",
            "correlate a.csv b.csv",
            "accuracy of b.csv is constant",
        ),
        ("arch,x\n00000000,1\n", "top b.csv", "name a column with --maximize"),
        (CLEAN, "top b.csv --without skip", "no architecture of b.csv has 'skip'"),
        (CLEAN, "top b.csv --at-least macs", "--at-least: 'macs' is not of the form"),
        (CLEAN, "get b.csv 4", "has no architecture with the text, tuple or index 4"),
        (CLEAN, "get c.csv 4", "there is no table"),
    ],
)
def test_what_cannot_be_answered_says_why(cli, write, other, arguments, message):
    write(CLEAN, "a.csv"), write(other, "b.csv")
    done = cli("table", *arguments.split())
    assert (done.status, message in done.err) == (2, True), done.err


def test_a_search_scores_just_a_tables_networks_and_is_a_table_itself(table, tables, write):
    published = tables / "nas-bench-macro_cifar10.json"
    search = Search(
        macro(), Lookup(published), strategy=Grid(write(CLEAN, "t.csv")), minimize="macs"
    )
    rows = search.run("run", inline=True).rows
    assert [row["arch"] for row in rows] == [line[:8] for line in CLEAN.split()[1:]]
    assert table("top", "run", "--without", "skip")[0]["arch"] == "11111111"  # Its own direction.
    assert table("correlate", "run", published, "--x", "accuracy")["pearson"] == pytest.approx(1)
    with pytest.raises(InputError, match="there is no table"):
        Search(macro(), Lookup(published), strategy=Grid("no.csv"), minimize="macs").run("other")


def test_the_quick_way_to_numbers_agrees_with_the_careful_one():
    rng = random.Random(0)
    pieces = ["0", "1", "25", "-", "+", ".", ",", "e", "E", "999", "null", ""]
    taken = 0
    for _ in range(5000):
        cells = ["".join(rng.choices(pieces, k=rng.randint(1, 3))) for _ in range(2)]
        if quick := _plain_numbers(cells):
            taken += 1
            assert repr(quick) == repr([_number(cell, ".") for cell in cells])
    assert taken > 100
