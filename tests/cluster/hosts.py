"""A head, a worker and a launcher on this machine, as hosts that share nothing but the install.

Each has its own network, processes, /tmp and home. None has a route out, as a cluster's Ray asks
for the way to a public address to learn its own. `ray stop` on one sees no other process.
It needs root, iproute2, openssh-server and rsync.
"""

import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

ADDRESSES = {"launcher": "10.77.0.1", "head": "10.77.0.2", "worker": "10.77.0.3"}
HOME = "/tmp/home"
PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/bin"
CLEAN = ["env", "-i", f"HOME={HOME}", f"PATH={PATH}", "TERM=dumb", "RAY_USAGE_STATS_ENABLED=0"]
SSHD = [
    "/usr/sbin/sshd", "-D", "-f", "/dev/null", "-h", f"{HOME}/.ssh/id_ed25519",
    "-oPidFile=none", "-oStrictModes=no", "-oAuthenticationMethods=publickey",
]  # fmt: skip


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it took too long"
        time.sleep(0.2)
    return value


class Host:
    def __init__(self, name, folder):
        self.name, self.address, self._folder = name, ADDRESSES[name], folder
        self.network, self.home = f"raynas{os.getpid()}-{name}", folder / name / "home"
        self._init = None

    @property
    def is_on(self):
        return self._init is not None

    def power_on(self):
        self.power_off()  # A test that failed may have left it on.
        folder = shlex.quote(str(self._folder))
        script = f"""
            hostname {self.name}
            for name in passwd hosts; do mount --bind {folder}/$name /etc/$name; done
            mount -t tmpfs none /dev/shm
            mount -t tmpfs none /run
            mount --bind {folder}/{self.name} /tmp
            mkdir /run/sshd
            echo up
            {shlex.join(SSHD)} & wait
        """
        apart = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--uts"]
        command = ["ip", "netns", "exec", self.network, *apart, *CLEAN, "bash", "-ec", script]
        self._power = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        said = self._power.stdout.readline()
        assert said == b"up\n", said
        (self._init,) = psutil.Process(self._power.pid).children()
        assert self.run("ip route show default; ip -6 route show default").stdout == ""

    def power_off(self):
        """Every process on it ends at once."""
        if self._init:
            self._init.kill()
            self._power.communicate()
            self._init = None

    def start(self, command):
        inside = ["nsenter", f"--target={self._init.pid}", "--net", "--pid", "--mount", "--uts"]
        return subprocess.Popen(
            [*inside, *CLEAN, "bash", "-c", f"cd; {command}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, command, status=0):
        process = self.start(command)
        process.stdout = process.communicate(timeout=400)[0]
        assert process.returncode == status, process.stdout
        return process

    def processes(self, title):
        """Those on this host whose command line has that text."""
        here = os.readlink(f"/proc/{self._init.pid}/ns/pid")
        return [
            process
            for process in psutil.process_iter(["cmdline"])
            if title in " ".join(process.info["cmdline"] or ()) and _namespace(process) == here
        ]


def _namespace(process):
    try:
        return os.readlink(f"/proc/{process.pid}/ns/pid")
    except OSError:
        return None


class Hosts:
    def __init__(self, folder):
        self._folder = folder
        self._all = self.launcher, self.head, self.worker = [Host(n, folder) for n in ADDRESSES]

    def __enter__(self):
        assert not PATH.startswith("/tmp/"), "each host has its own /tmp, so clone elsewhere"
        folder, key = self._folder, self._folder / "key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        users = f"me:*:0:0::{HOME}:/bin/bash\nsshd:*:100:65534::/run/sshd:/bin/false\n"
        (folder / "passwd").write_text(users)
        names = {"localhost": "127.0.0.1"} | ADDRESSES
        (folder / "hosts").write_text("".join(f"{at} {name}\n" for name, at in names.items()))
        try:
            for host in self._all:
                self._furnish(host, key)
                self._wire(host)
                host.power_on()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _furnish(self, host, key):
        (host.home / ".ssh").mkdir(parents=True)
        shutil.copy(key, host.home / ".ssh/id_ed25519")
        shutil.copy(f"{key}.pub", host.home / ".ssh/authorized_keys")
        (host.home / ".bashrc").write_text(f"export PATH={PATH} RAY_USAGE_STATS_ENABLED=0\n")
        # With this file, Ray does not ask the clouds' metadata addresses where it is.
        (host.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")

    def _wire(self, host):
        def ip(where, command):
            subprocess.run(["ip", "-n", where.network, *command.split()], check=True)

        subprocess.run(["ip", "netns", "add", host.network], check=True)
        if host is self.launcher:
            ip(host, "link add lan type bridge")
        else:
            ip(self.launcher, f"link add {host.name} type veth peer lan netns {host.network}")
            ip(self.launcher, f"link set {host.name} master lan up")
        ip(host, f"address add {host.address}/24 dev lan")
        ip(host, "link set lan up")
        ip(host, "link set lo up")

    def __exit__(self, *_):
        for host in self._all:
            host.power_off()
            subprocess.run(["ip", "netns", "delete", host.network], capture_output=True)
