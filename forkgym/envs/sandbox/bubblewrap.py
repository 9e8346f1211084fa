"""The default sandbox, which isolates commands in Linux namespaces with bubblewrap."""

import functools
import glob
import importlib.metadata
import os
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Mapping

from packaging.requirements import Requirement

from forkgym.core.errors import UsageError
from forkgym.envs.sandbox.base import Sandbox
from forkgym.envs.sandbox.process import Limits

# Programs and libraries, but not /usr/src or /usr/local/src, where images keep a project's files.
_SYSTEM = """/bin /sbin /lib /lib32 /lib64 /usr/bin /usr/sbin /usr/lib /usr/lib32 /usr/lib64
/usr/libexec /usr/include /usr/share /etc/alternatives /etc/ld.so.cache""".split()
_PACKAGES, _PROGRAMS = "/sandbox/packages", "/sandbox/bin"
_OR_UNCONFINED = (
    "To run the model's code with your own rights instead, set env_args.sandbox=unconfined."
)


class Bubblewrap(Sandbox):
    """A Linux sandbox with no network and none of the host's environment variables.

    Of the host's files, a command sees only system programs and libraries, Python's standard
    library, and `packages`.

    Args:
        limits: The limits on each command. The default is `Limits()`.
        packages: The installed distributions that commands may import, with what they require.

    Example:
        sandbox = Bubblewrap(Limits(seconds=5), packages=["numpy"])
        result = sandbox.run(["python", "-c", "import numpy; print(numpy.pi)"])
    """

    advice = (
        "bubblewrap needs user namespaces, or for root the right to mount: in Docker, use "
        "--privileged; on Ubuntu 24.04, allow bwrap in AppArmor. Python's own files must be "
        f"readable by all. {_OR_UNCONFINED}"
    )

    def python(self, limits: Limits) -> list[str]:
        if (program := _program()) is None:
            how = "apt-get install bubblewrap" if sys.platform == "linux" else "it needs Linux"
            raise UsageError(f"Running a model's code needs bubblewrap: {how}. {_OR_UNCONFINED}")
        words = [program, "--as-pid-1", "--cap-drop", "ALL"]
        words += [f"--unshare-{kind}" for kind in ("pid", "net", "ipc", "uts", "cgroup-try")]
        if self._as_root():  # the supervisor's first act is to become nobody
            words += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        words += ["--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
        for folder, size in (("/tmp", limits.disk_mb << 20), ("/dev/shm", 1 << 20)):
            if _has_size(program):
                words += ["--size", str(size)]
            words += ["--perms", "1777", "--tmpfs", folder]
        words += _mounts(self.packages)
        words += ["--remount-ro", "/", "--remount-ro", "/dev", "--chdir", "/"]
        return [*words, f"{_PROGRAMS}/python"]

    def variables(self) -> Mapping[str, str]:
        return {"PATH": f"{_PROGRAMS}:/usr/bin:/bin", "PYTHONPATH": _PACKAGES}

    def _as_root(self) -> bool:
        return os.getuid() == 0


@functools.cache
def _program() -> str | None:
    return shutil.which("bwrap") if sys.platform == "linux" else None


@functools.cache
def _has_size(program: str) -> bool:
    """Whether bwrap has `--size` (from 0.7). Without it, only the supervisor limits total disk."""
    return b"--size" in subprocess.run([program, "--help"], capture_output=True).stdout


@functools.cache
def _mounts(packages: tuple[str, ...]) -> list[str]:
    """The bwrap options that show the system's programs, Python and `packages`, all read-only."""
    interpreter = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    library = os.path.dirname(os.path.realpath(sysconfig.get_path("stdlib")))
    words: list[str] = []
    bound: dict[str, str] = {}

    def bind(source: str, target: str) -> None:
        # By default, bubblewrap would make the target's parent folders private to their owner.
        words.extend(["--perms", "0755", "--dir", os.path.dirname(target)])
        words.extend(["--ro-bind", source, target])
        bound[target] = source

    for path in (*_SYSTEM, interpreter, library):
        if os.path.islink(path):
            words += ["--symlink", os.readlink(path), path]
        elif os.path.exists(path) and not any(f"{path}/".startswith(f"{b}/") for b in bound):
            bind(path, path)
    # What is installed beside Python may hold benchmarks' answers, and forkgym's own generators.
    installed = [*site.getsitepackages([sys.base_prefix]), *glob.glob("/usr/lib/py*/*-packages")]
    for path in sorted(set(map(os.path.realpath, installed))):
        if os.path.isdir(path) and any(path.startswith(f"{top}/") for top in bound):
            words += ["--tmpfs", path, "--remount-ro", path]
    words += ["--perms", "0755", "--dir", _PROGRAMS]
    for name in ("python", "python3"):
        words += ["--symlink", interpreter, f"{_PROGRAMS}/{name}"]
    for name, path in sorted(_package_files(packages).items()):
        bind(path, f"{_PACKAGES}/{name}")
    return words


def _package_files(packages: tuple[str, ...]) -> dict[str, str]:
    """The top-level files and folders of these distributions and of all that they require."""
    found: dict[str, str] = {}
    try:
        wanted = list(map(Requirement, packages))
        for each in wanted:
            distribution = importlib.metadata.distribution(each.name)
            top_level = {file.parts[0] for file in distribution.files or ()}
            for name in top_level - {"..", "__pycache__"}:
                if os.path.exists(path := str(distribution.locate_file(name))):
                    found[name] = path
            for needed in map(Requirement, distribution.requires or ()):
                applies = needed.marker is None or any(
                    needed.marker.evaluate({"extra": extra}) for extra in ("", *each.extras)
                )
                if applies and needed not in wanted:
                    wanted.append(needed)
    except importlib.metadata.PackageNotFoundError as error:
        raise UsageError(f"The sandbox's package {error.name} is not installed.") from None
    except ValueError as error:
        raise UsageError(f"packages must be names as pip takes them: {error}") from None
    return found
