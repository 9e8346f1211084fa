"""A task's repository as the agent gets it, without its future, and the agent's diff to it."""

import collections
import errno
import functools
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from forkgym.core.errors import EnvError
from forkgym.envs.containers.container import Container, ContainerLimits
from forkgym.envs.containers.image import Image
from forkgym.envs.node_limits import NodeLimit

FOLDER = "/testbed"
ENTER = (
    "if [ -d /opt/miniconda3/envs/testbed ]; then source /opt/miniconda3/bin/activate; "
    f"conda activate testbed; fi; cd {FOLDER}"
)
"""Takes a shell to the repository, and to the Python that SWE-bench's images have for it."""

_BASELINE = "/var/lib/forkgym/baseline"
_NEW_FILE_BYTES = 256 << 10
"""A larger new file is taken for the output of a program, and is left out of the diff."""
_DIFF_BYTES = 2 << 20
_PREPARE_SECONDS = 1800
_KEPT_REPOSITORIES = 16
"""How many prepared repositories wait for later episodes. Each holds a copy of its history."""
_PREPARE_SCRIPT, _DIFF_SCRIPT = (Path(__file__).with_name(n) for n in ("prepare.sh", "diff.sh"))
_image_locks: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)
_finding_lock = threading.Lock()
_images_at_once = NodeLimit("images", 4)
"""A step may begin with hundreds of new images, whose pulls would all run out of time together."""


class NoDiffError(Exception):
    """The agent has left its container in a state from which no diff can be taken."""


class Repository:
    """Makes containers in which the repository is prepared for an agent. Threads may share it."""

    def __init__(self, image: Image, base_commit: str, limits: ContainerLimits) -> None:
        self.image = image
        self.limits = limits
        self._base_commit = base_commit
        self._prepared: Container | None = None
        self._lock = threading.Lock()

    def container(self) -> Container:
        """A new container. The first call prepares the repository, and later ones only fork."""
        with self._lock:
            if self._prepared is None:
                self._prepared = self._prepare()
            return self._prepared.fork()

    def _prepare(self) -> Container:
        words = ["bash", "-c", _PREPARE_SCRIPT.read_text(), "prepare", self._base_commit, _BASELINE]
        with Container(self.image, self.limits) as container:
            done = container.run(words, seconds=_PREPARE_SECONDS)
            if done.ending:
                raise EnvError(
                    f"The repository could not be prepared ({done.ending}): "
                    f"{done.stderr.strip()[-300:]}. The image needs bash, git and {FOLDER}."
                )
            container.shell(ENTER)
            return container.fork()  # which holds no process while it waits

    def __deepcopy__(self, memo: dict[int, Any]) -> "Repository":
        return self


def repository_of(image: str, base_commit: str, limits: ContainerLimits) -> Repository:
    """The repository in the image that a row names. Episodes of one task get the same object."""
    with _finding_lock:
        lock = _image_locks[image]
    with lock:  # a task's episodes start together, and one pull and one preparation serve them all
        return _repository(_image(image).root, image, base_commit, limits)


def forget_images() -> None:
    """Look every image up anew, since one may have been built again since the last run."""
    _image.cache_clear()


@functools.lru_cache(_KEPT_REPOSITORIES)
def _repository(root: Path, image: str, base_commit: str, limits: ContainerLimits) -> Repository:
    """`root` is only part of the key: it changes when the image's files do."""
    return Repository(_image(image), base_commit, limits)


@functools.cache
def _image(name: str) -> Image:
    with _images_at_once.blocking_place():
        if not name.startswith("/"):
            image = Image.from_registry(name)
        elif Path(name, "Dockerfile").exists():
            image = Image.build(name, seconds=3600)
        else:
            image = Image.from_folder(name)
    # The official harness sets both, whatever the image says.
    return replace(image, workdir=FOLDER, user="root")


def diff_of(container: Container) -> str:
    """The agent's changes to the repository's files, as a patch for `git apply`.

    Raises:
        NoDiffError: If the diff is too large, or the agent has broken what takes it.
    """
    try:
        return _diff_bytes(container).decode()
    except UnicodeDecodeError:
        # A prediction is JSON text, so other bytes survive only in git's form for binary files.
        return _diff_bytes(container, "-c", "diff.any.binary=true").decode(errors="replace")


def _diff_bytes(container: Container, *git_options: str) -> bytes:
    arguments = [_BASELINE, str(_NEW_FILE_BYTES), str(_DIFF_BYTES), *git_options]
    done = container.run(["bash", "-c", _DIFF_SCRIPT.read_text(), "diff", *arguments])
    if done.ending:
        raise NoDiffError(f"no diff could be taken ({done.ending}): {done.stderr.strip()[-200:]}")
    try:
        return container.read(f"{_BASELINE}/diff", limit=_DIFF_BYTES)
    except OSError as error:
        if error.errno == errno.EFBIG:
            raise NoDiffError(f"the diff is larger than {_DIFF_BYTES >> 20} MiB") from None
        raise NoDiffError(f"no diff could be taken: {error.strerror}") from None
