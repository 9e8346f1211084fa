"""Two hosts on one Linux machine, made of namespaces and joined by a virtual cable.

Each has its own network with no route out, processes, name, /tmp, /dev/shm, home and working
directory. They share the folder `SHARED` and what is installed. As on Debian, a host's own name
resolves to a loopback address.

The namespaces have no names, and each host's first process ends with its standard input. So
nothing outlives the test's process, however that ends.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import kit

ADDRESSES = {"alpha": "10.99.0.1", "beta": "10.99.0.2"}
SHARED, WORK, HOME = "/tmp/shared", "/tmp/work", "/tmp/home"
"""Folders, as a host sees them."""
_NAMESPACES = ["--net", "--mount", "--uts", "--ipc", "--pid"]
_UNSHARE = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
_INIT = """
import signal, sys
signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which reaps the host's orphans
print(flush=True)
sys.stdin.read()
"""


def skip_unless_possible():
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"hosts need {', '.join(missing)}")
    trial = subprocess.run([*_UNSHARE, "ip", "link", "add", "type", "veth"], capture_output=True)
    if trial.returncode:
        pytest.skip(f"hosts need namespaces and veth, as root: {trial.stderr.decode().strip()}")


class Host:
    def __init__(self, name, folder, shared):
        self.name, self.address = name, ADDRESSES[name]
        self._disk, self._shared = folder / name, shared
        self.work = self.outside(WORK)
        self._started = []
        for each in (WORK, HOME):
            self.outside(each).mkdir(parents=True)

    def outside(self, path):
        """Where the test finds a path that is below the host's /tmp."""
        return self._disk / Path(path).relative_to("/tmp")

    def boot(self):
        command = [*_UNSHARE, sys.executable, "-S", "-c", _INIT]
        pipe = subprocess.PIPE
        self._machine = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        assert self._machine.stdout.readline(), self._machine.stderr.read()
        (self.init,) = psutil.Process(self._machine.pid).children()

        names = ADDRESSES | {self.name: "127.0.1.1", "localhost": "127.0.0.1"}
        table = self._disk / "hosts"
        table.write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        self.do("mount", "--bind", table, "/etc/hosts")
        self.do("mount", "-t", "tmpfs", "tmpfs", "/dev/shm")
        installed = {kit.ROOT, Path(sys.prefix), Path(sys.base_prefix)}
        kept = {path: path for path in sorted(installed) if path.is_relative_to("/tmp")}
        for inside, source in (kept | {SHARED: self._shared}).items():
            self.outside(inside).mkdir(parents=True, exist_ok=True)
            self.do("mount", "--bind", source, self.outside(inside))
        self.do("mount", "--rbind", self._disk, "/tmp")
        self.do(sys.executable, "-S", "-c", f"import socket; socket.sethostname({self.name!r})")
        self.do("ip", "link", "set", "lo", "up")

    def do(self, *words):
        subprocess.run(self._entering(words), check=True)

    def _entering(self, words):
        return ["nsenter", "--target", str(self.init.pid), *_NAMESPACES, *map(str, words)]

    def start(self, *words, cwd=WORK, **variables):
        """Start a command. The process has its output so far as `output()`."""
        usual = {name: os.environ[name] for name in ("PATH", "OMP_NUM_THREADS")}
        usual |= {"HOME": HOME, "PYTHONPATH": str(kit.ROOT), "PYTHONUNBUFFERED": "1"}
        usual |= {"HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0"}
        log = self._disk.with_name(f"{self.name}-{len(self._started)}.log")
        with log.open("w") as file:
            process = subprocess.Popen(
                self._entering(["env", "--chdir", cwd, *words]),
                env=usual | variables,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        process.output = log.read_text
        self._started.append(process)
        return process

    def python(self, *words, **options):
        return self.start(sys.executable, *words, **options)

    def processes(self):
        """The command lines of all that runs on the host, but for its first process."""
        own, found = os.readlink(f"/proc/{self.init.pid}/ns/pid"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/pid") == own and process != self.init:
                    found.append(" ".join(process.cmdline()))
        return found

    def unplug(self):
        """Take the cable out. The other host's sockets hear nothing more, not even a reset."""
        self.do("ip", "link", "set", "eth0", "down")

    def plug_in(self):
        self.do("ip", "link", "set", "eth0", "up")

    def crash(self):
        """Kill all of the host's processes at once. Its disk stays."""
        if self._machine.poll() is None:
            self.init.kill()
            self._machine.communicate()
        for process in self._started:
            process.wait()


class Hosts:
    """The hosts `alpha` and `beta`. `shared` is where the test finds their `SHARED`."""

    def __init__(self, folder):
        self.shared = folder / "shared"
        self.shared.mkdir(parents=True)
        self.alpha, self.beta = (Host(name, folder, self.shared) for name in ADDRESSES)

    def __iter__(self):
        return iter((self.alpha, self.beta))

    def __enter__(self):
        skip_unless_possible()
        with contextlib.ExitStack() as stack:
            for host in self:
                host.boot()
                stack.callback(host.crash)
                # A network goes with its last process, and would take both ends of the cable.
                stack.enter_context(open(f"/proc/{host.init.pid}/ns/net"))
            self._join()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _join(self):
        # In alpha's network alone, since its own processes cannot name beta's.
        in_alpha = ["nsenter", "--target", str(self.alpha.init.pid), "--net"]
        cable = ["eth0", "type", "veth", "peer", "name", "eth0", "netns", str(self.beta.init.pid)]
        subprocess.run([*in_alpha, "ip", "link", "add", *cable], check=True)
        for host in self:
            host.do("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
            host.plug_in()
