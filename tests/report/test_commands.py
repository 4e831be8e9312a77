import http.client
import json
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from ray import tune

from raynas import Grid, Search
from raynas.cli import watch
from raynas.report import picture
from raynas.report.follower import Follower
from raynas.report.view import view


def get(url, path="/data", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def data(server, known=""):
    return json.loads(get(server.url, f"/data?known={known}")[1])


def test_watch_serves_on_loopback_without_torch_ray_or_the_config_until_ctrl_c(written):
    written.start()
    written.result(1)
    Path("run/config.py").write_text("open('ran', 'w')")
    command = [sys.executable, "-X", "importtime", "-m", "raynas", "watch", "run", "--port", "0"]
    with (
        Path("log").open("w") as log,
        subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            # A shell's background job inherits a Ctrl-C that is ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            assert b"plotly.js" in get(url, "/")[1]
            assert json.loads(get(url)[1])["view"]["counts"]["ok"] == 1
        finally:
            process.send_signal(signal.SIGINT)
    lines = Path("log").read_text().splitlines()
    imported = {line.split("|")[-1].strip() for line in lines}
    assert "moocore" in imported and not imported & {"torch", "ray"}
    assert (process.returncode, lines[-1]) == (130, "raynas: stopped watching")
    assert not Path("ran").exists()


def test_the_server_gives_out_nothing_else_and_only_under_its_own_name(written, served):
    written.start()
    url = served().url
    for path in ("/run.json", "/journal.jsonl", "/../run/run.json", "/data/..", "/static/page.js"):
        assert get(url, path)[0] == 404
    for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com:80", "", "[x"):
        assert get(url, Host=host)[0] == get(url, "/", Host=host)[0] == 403
    for host in ("localhost:9000", "127.0.0.1", "[::1]:1"):  # A tunnel may have any port.
        assert get(url, Host=host)[0] == 200


def test_a_server_on_every_address_answers_to_any_name(served):
    port = served(host="0.0.0.0").server_address[1]
    assert get(f"http://127.0.0.1:{port}", Host="head-node")[0] == 200


def test_a_view_is_sent_once_and_a_damaged_journal_is_explained(written, served):
    server = served()
    assert data(server)["view"]["goal"] is None
    written.start()
    first = data(server)
    assert first["view"]["goal"] and data(server, first["version"])["view"] is None
    written.append("nonsense\n")
    written.result(1)
    assert "line 2, is damaged" in data(server, first["version"])["error"]
    journal = written.folder.journal
    journal.write_text(journal.read_text().replace("nonsense\n", ""))
    assert (data(server)["error"], data(server)["view"]["counts"]["ok"]) == (None, 1)


@pytest.mark.parametrize(
    ("age", "phase", "state"),
    [(1, "Searching", "running"), (100, "Searching", "stale"), (100, None, "ended")],
)
def test_activity_counts_only_while_it_is_fresh(written, served, age, phase, state):
    written.start()
    server = served()
    assert data(server)["activity"] is None
    written.folder.activity.write_text("[")
    assert data(server)["activity"] is None
    written.folder.activity.write_text(json.dumps({"time": time.time() - age, "phase": phase}))
    assert data(server)["activity"]["state"] == state


def test_a_taken_port_is_an_error_only_if_it_was_asked_for(cli, written, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = cli("watch", "run", "--port", port)
        assert done.status == 2 and f"port {port} is taken" in done.err
        monkeypatch.setattr(watch, "PORT", port)
        with watch._server([written.folder], "127.0.0.1", None) as server:
            assert urlsplit(server.url).port != port


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["watch", "run/run.json"], "is a file"),
        (["watch", "run", "--port", "70000"], "--port: 70000 is not a whole number from 0"),
        (["watch", "run", "--host", ""], "--host is empty"),
        (["watch", "run", "--host", "é" * 70], "cannot listen on é"),
        (["show", "run", "--plot", "front.txt"], "does not end in one of .png, .pdf"),
        (["show", "run", "--plot", "absent/front.png"], "there is no folder absent"),
    ],
)
def test_bad_input(cli, written, arguments, message):
    written.start()
    done = cli(*arguments)
    assert done.status == 2 and message in done.err


@pytest.mark.parametrize(
    ("name", "start", "objectives"),
    [("a.png", b"\x89PNG", 1), ("a.PDF", b"%PDF", 2), ("a.svg", b"<?xml", 3)],
)
def test_show_saves_the_plot(cli, written, name, start, objectives):
    names = ["$\\nonsense{$", "cost", "size"]
    written.start(maximize=names[:1], minimize=names[1:objectives], at_most={"cost": 500})
    for x in (1, 10, 100, 1000):
        written.add("result", choices={"x": x}, metrics=dict.fromkeys(names, x))
    done = cli("show", "run", "--json", "--plot", name)
    assert done.status == 0 and Path(name).read_bytes().startswith(start)
    axes = picture.draw(view(written.folder, Follower(written.folder.journal).read())).axes[0]
    drawn = {dots.get_label(): dots.get_offsets()[:, 1].tolist() for dots in axes.collections}
    front = [row["x"] for row in json.loads(done.out)]
    assert (drawn["best" if objectives == 1 else "front"], drawn["infeasible"]) == (front, [1000])
    assert (axes.get_ylabel(), axes.get_yscale()) == (names[0], "log")


def test_show_compares_runs_on_one_scale(cli):
    def run(name, points, **goal):
        def trial(config):
            return dict(zip("ab", points[config["at"]], strict=True))

        space, goal = {"at": tune.choice(range(len(points)))}, goal or {"minimize": ["a", "b"]}
        Search(space, trial, strategy=Grid(), **goal).run(name, inline=True)

    run("wide", [(0, 10), (10, 0), (5, 5)])
    run("narrow", [(5, 5), (6, 6)])
    run("other", [(1, 1)], maximize="a")
    done = cli("show", "wide", "narrow", "--plot", "both.png")
    # Scaled to 0..1, up to 1.1: the ends have 0.21, the middle 0.36, and all three 0.46.
    assert [line.split()[4:6] for line in done.out.splitlines()[2:4]] == [
        ["1.0000", f"{21 / 46:.4f}"],
        [f"{36 / 46:.4f}", f"{36 / 46:.4f}"],
    ]
    assert Path("both.png").stat().st_size > 1000
    assert [*map(len, json.loads(cli("show", "wide", "narrow", "--json").out).values())] == [3, 1]
    done = cli("show", "wide", "other")
    assert (done.status, "other is to maximize a" in done.err) == (2, True)
