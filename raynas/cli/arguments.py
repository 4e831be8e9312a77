"""Every command and flag."""

import argparse


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="raynas",
        description="Neural architecture search and hyper-parameter tuning on Ray Tune.",
        epilog="Exit status: 0 done, 1 the run failed, 2 bad usage or input, 130 interrupted.",
    )
    top.add_argument("--version", action="store_true", help="print the version")
    commands = top.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, job: str, *, config: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=job, description=job, allow_abbrev=False)
        if config:
            sub.add_argument("config", metavar="CONFIG", help="a Python file that sets `search`")
            sub.add_argument("--out", metavar="DIR", help="the run directory (runs/<config name>)")
        return sub

    shrink = command("shrink", "make a trained model faster: write a config for it, and run that")
    add = shrink.add_argument
    add("model", metavar="MODEL", help="from Hugging Face, timm or torchvision, or FILE.py:NAME")
    add("--data", metavar="PATH", required=True, help="labelled sentences, or class folders")
    add("--valid", metavar="PATH", help="examples to choose by (default: a share of --data)")
    add("--test", metavar="PATH", help="examples that choose nothing, to score the front on")
    add("--size", metavar="N", type=int, help="of images, in pixels (default: the model's own)")
    add("--out", metavar="DIR", help="the run directory (runs/<model name>)")

    search = command("search", "run a search, or go on with one", config=True)
    search.add_argument("--address", metavar="ADDR", help="a running Ray to use")
    search.add_argument("--inline", action="store_true", help="run in this process, without Ray")
    search.add_argument("--retry-failed", action="store_true", help="try failed candidates again")

    check = command(
        "check", "validate a config, try one candidate and estimate the time", config=True
    )
    train = command("train", "train a config's super-net, or one network alone", config=True)
    train.add_argument("--arch", metavar="TEXT", help="the network, then any ,name=value")
    for sub in (shrink, search, check, train):
        sub.add_argument(
            "--changed",
            choices=("keep", "rescore"),
            type=str.lower,
            help="after an edit: keep the old scores, or mark them stale and measure again",
        )

    profile = command("profile", "write this machine's latency table, or time an exported file")
    profile.add_argument("config", metavar="CONFIG|FILE", help="a config, or a .onnx or .pt2 file")
    profile.add_argument("-o", "--output", metavar="CSV", help="the table (DIR/latency.csv)")
    profile.add_argument("--out", metavar="DIR", help="the run directory (runs/<config name>)")
    profile.add_argument("--metric", metavar="NAME", help="which of a config's several latencies")
    profile.add_argument("--threads", type=int, metavar="N", help="for a file (1)")
    profile.add_argument("--batch", type=int, metavar="N", help="for a file (1)")
    profile.add_argument("--device", help="for a file: cpu or cuda (cpu)")

    show = command("show", "print a run's front and finalists, or compare runs")
    show.add_argument("runs", metavar="RUN", nargs="+", help="a run directory")
    show.add_argument("--json", action="store_true", help="print the front as a list of rows")
    show.add_argument("--plot", metavar="FILE", help="also save its plot, as .png, .pdf or .svg")

    watch = command("watch", "serve a live page of a run, or of several side by side")
    watch.add_argument("runs", metavar="RUN", nargs="+", help="a run; none of its code is run")
    watch.add_argument("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    watch.add_argument("--port", type=int, help="the port (8377, or a free one if that is taken)")

    export = command("export", "write one network to a file, and verify it")
    export.add_argument(
        "run", metavar="RUN|NAME", help="a run, whose config is run; a named network; or a space"
    )
    export.add_argument(
        "-o", "--output", metavar="FILE", required=True, help="a .onnx, .pt2 or .pt file"
    )
    which = export.add_mutually_exclusive_group()
    which.add_argument("--arch", metavar="TEXT", help="the network (default: the best)")
    which.add_argument("--row", metavar="N", help="that row's, or a finalist's, as in 12 or F1")
    which.add_argument(
        "--at-most", metavar="METRIC=X", action="append", help="the best within this limit"
    )
    which.add_argument(
        "--within",
        metavar="METRIC=X",
        action="append",
        help="the cheapest that is at most so much worse than the original, or than the best",
    )
    export.add_argument("--config", metavar="FILE", help="for a run made by search.run()")
    export.add_argument("--shape", metavar="C,H,W", help="for a NAME: one input's shape")
    export.add_argument("--classes", metavar="N", type=int, help="for a NAME: its outputs")

    _stats(command("stats", "parameters, MACs and activations of one network, layer by layer"))
    _table(command("table", "query, import and correlate tables of results"))
    _audit(command("audit", "does a run's super-net rank networks as real training does?"))
    command("list", "list the built-in spaces, networks, data sets, trials and strategies")
    return top


def _stats(stats: argparse.ArgumentParser) -> None:
    add = stats.add_argument
    add("model", metavar="MODEL", help="a network, a space, FILE.py:NAME, an ONNX file or a run")
    add("--shape", metavar="C,H,W", help="of one input (default: the network's own)")
    add("--classes", metavar="N", type=int, help="the number of outputs")
    add("--input", metavar="FILE", help="real inputs, as .npy or .npz, for means and deviations")
    add("--params", action="store_true", help="print the table of parameters")
    add("--macs", action="store_true", help="print the table of operations")
    add("--activations", action="store_true", help="print that table (default: all three)")
    add("--all", action="store_true", help="all three tables, and a graph in ./log")
    add("--bar-length", metavar="N", type=int, default=20, help="of the longest bar (20)")
    add("--tensorboard", metavar="DIR", help="also write the graph there")
    counted = "for each call of a layer or operation"
    add("--count", metavar="NAME=MACS", action="append", help=counted)
    add("--json", action="store_true", help="print every table and total as JSON")
    which = stats.add_mutually_exclusive_group()
    which.add_argument("--arch", metavar="TEXT", help="of a space, or of a run (default: its best)")
    which.add_argument(
        "--at-most", metavar="METRIC=X", action="append", help="a run's best within this limit"
    )
    add("--config", metavar="FILE", help="for a run made by search.run()")


def _table(table: argparse.ArgumentParser) -> None:
    jobs = table.add_subparsers(dest="job", metavar="JOB", required=True)
    kinds = "a CSV file, NAS-Bench-Macro's JSON or a run"

    def job(name: str, text: str) -> argparse.ArgumentParser:
        sub = jobs.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    top = job("top", "the best rows")
    add = top.add_argument
    add("table", metavar="TABLE", help=kinds)
    by = top.add_mutually_exclusive_group().add_argument
    by("--maximize", "--by", metavar="COLUMN", help="default: a run's objective, or accuracy")
    by("--minimize", metavar="COLUMN", help="the lowest first")
    add("-n", "--rows", metavar="N", type=int, default=10, help="how many (10)")
    add("--without", metavar="TEXT", action="append", help="none with this op, such as skip")
    add("--with", dest="having", metavar="TEXT", action="append", help="only those with it")
    add("--at-most", metavar="COLUMN=X", action="append", help="only those within this limit")
    add("--at-least", metavar="COLUMN=X", action="append", help="likewise")

    add = job("get", "one architecture's row").add_argument
    add("table", metavar="TABLE", help=kinds)
    add("arch", metavar="ARCH", help="a text form, a tuple or an index")

    add = job("import", "turn NATS-Bench, NAS-Bench-201 or UniNAS files into CSV").add_argument
    add("source", metavar="SOURCE", help="a folder or file; none of its code is run")
    add("-o", "--output", metavar="CSV", required=True, help="the table to write")

    add = job("correlate", "how well two tables agree on the architectures of both").add_argument
    add("a", metavar="A", help=kinds)
    add("b", metavar="B", help="likewise")
    add("--x", metavar="COLUMN", help="of A (default: each column that both have)")
    add("--y", metavar="COLUMN", help="of B")
    add("--plot", metavar="FILE", help="also save scatter plots, as .png, .pdf or .svg")


def _audit(audit: argparse.ArgumentParser) -> None:
    add = audit.add_argument
    add("run", metavar="RUN", help="a run directory, whose config is run")
    add("--networks", metavar="N", type=int, help="how many to train alone (30)")
    add("--repeats", metavar="N", type=int, help="of those, again with another seed (6)")
    add("--epochs", metavar="N", type=int, help="default: those of `finish`, or of the super-net")
    add("--table", metavar="TABLE", help="true results, in place of any training")
    add("--column", metavar="COLUMN", help="of that table (default: named like the metric)")
    add("--json", action="store_true", help="print the audit as JSON")
    add("--config", metavar="FILE", help="for a run made by search.run()")
    add("--address", metavar="ADDR", help="a running Ray to use")
    add("--inline", action="store_true", help="train in this process, without Ray")
