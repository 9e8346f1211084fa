"""What has changed since a run, although a replay cannot show it: a grader, or a model's files."""

from pathlib import Path

from forkgym.core.model_folders import base_of
from forkgym.harness.backends.backend import ORACLE
from forkgym.harness.runs import sources
from forkgym.harness.runs.hashes import model_identity
from forkgym.harness.runs.resume import fingerprint
from forkgym.harness.tasksets.taskset import TaskSet
from forkgym.harness.viewer.forking.job import Job


def changed_environment(job: Job, taskset: TaskSet) -> list[str]:
    """The names of the environment's files and graders that are not as the run recorded them."""
    record = job.run.config["record"]
    if "sources" not in record:  # the first release joined the hashes of the environment's files
        recorded = record.get("env_hash")
        files = taskset.files if recorded else []
        return [file.name for file in files if fingerprint(file) not in recorded]
    # Files of one name share a hash, so the members of a mix count although they are not loaded.
    makers = [*taskset.makers, *(member.env for member in job.config.mix)]
    now = sources.describe(job.config.model_copy(update={"model": ORACLE}), makers, {})
    changed = []
    for table in ("code", "files", "graders"):
        before = record["sources"].get(table, {})
        after = now.get(table, {})
        changed += [name for name in after if name in before and before[name] != after[name]]
    return changed


def changed_models(job: Job) -> list[str]:
    """The job's local model and its base, if the run used them and their files have changed."""
    if job.config.backend != "local":
        return []
    record, runs_model = job.run.config["record"], job.run.config["model"]
    used = {job.config.model, base_of(job.config.model)}
    if "sources" not in record:
        recorded = record.get("model_hash")
        differs = runs_model in used and recorded and fingerprint(Path(runs_model)) != recorded
        return [runs_model] if differs else []
    models = record["sources"].get("models", {})
    # The model comes last, since it may be its own base.
    hashes = {base_of(runs_model): models.get("base model"), runs_model: models.get("model")}
    known = [name for name in sorted(used) if hashes.get(name)]
    return [name for name in known if model_identity(name) not in (None, hashes[name])]
