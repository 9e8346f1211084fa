"""A trained model as one folder that a server can load, with how it was prompted."""

import shlex
from pathlib import Path
from typing import Any

from forkgym.agents.rendering.renderer import Renderer
from forkgym.core.errors import UsageError, require
from forkgym.core.redaction import masked, without_secrets
from forkgym.core.settings import checked
from forkgym.core.task import ENV
from forkgym.core.tree import offered
from forkgym.core.tree_format import read_trees
from forkgym.engine.settings import Compute, Learning
from forkgym.harness import resolve
from forkgym.harness.config.schema import RunConfig
from forkgym.harness.config.values import with_nones
from forkgym.harness.runs import atomic, inherited_settings, lineage, trust
from forkgym.harness.runs.folder import FORMAT, StoredRun

_PARSERS = {"hermes": "hermes", "xml": "qwen3_xml", "json": "llama3_json"}


def write(run: StoredRun, checkpoint: Path, out: Path) -> str:
    """Write a checkpoint as a merged model in `out`, and return the command that serves it."""
    if not out.name or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise UsageError(f"{out} exists already. Give another --out.")
    trust.check_syntax(run.folder / "config.toml", run.config)
    require("train", "Exporting a model", "torch", "transformers", "peft")
    from forkgym.engine.architecture import is_multimodal
    from forkgym.engine.weights import load_model, save_weights

    values = inherited_settings.prompting(with_nones(run.config)) | {"env": run.config["env"]}
    config = checked(RunConfig, resolve.with_model_found(values | {"model": str(checkpoint)}))
    renderer = Renderer.load(config.model, config.chat)
    # As for training all weights: merged, and in float32, which rounds no small update away.
    model = load_model(config.model, Compute(device="cpu"), Learning(lora_rank=0))
    sampling, template = config.sampling, renderer.template
    chat = config.chat.model_dump(exclude={"template", "template_args"})
    settings = config.model_dump(mode="json", include=inherited_settings.BUDGETS) | {"chat": chat}
    agent = {"format": FORMAT, "settings": settings, **masked(_prompts(run, renderer))}
    environment = {key: run.config[key] for key in inherited_settings.ENVIRONMENT}
    agent["environment"] = without_secrets(environment)
    agent["environment"]["env_hash"] = run.config["record"].get("env_hash")
    # The template's arguments are written into it, since a server would not pass them.
    variables = "".join(f"{{%- set {k} = {v!r} -%}}" for k, v in config.chat.template_args.items())
    own = renderer.tokenizer.chat_template
    renderer.tokenizer.chat_template = (
        {name: variables + text for name, text in own.items()}
        if isinstance(own, dict)
        else variables + own
    )
    # A server takes these as its defaults, so none of the base model's may stay.
    generation = {
        "eos_token_id": renderer.stop_ids,
        "max_new_tokens": sampling.max_tokens,
        "do_sample": bool(sampling.temperature),
        **sampling.model_dump(exclude={"max_tokens", "stop", "top_logprobs"}),
    }
    with atomic.drafting(out, out.with_name(f".{out.name}.draft")) as draft:
        save_weights(model, draft)
        renderer.tokenizer.save_pretrained(draft)
        atomic.replace_json(draft / "generation_config.json", generation)
        atomic.replace_json(draft / inherited_settings.AGENT, agent)
        atomic.replace_json(draft / lineage.EXPORTED, lineage.for_export(config.model))
    if trust.is_own(run.config):
        trust.remember(agent["environment"] | {"chat": chat})
    parser = template.native and _PARSERS.get(template.syntax.name)
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", parser] if parser else []
    if is_multimodal(model.config):  # the folder has no settings for preparing images
        flags.append("--language-model-only")
    return shlex.join(["vllm", "serve", str(out), "--dtype", "float32", *flags])


def _prompts(run: StoredRun, renderer: Renderer) -> dict[str, Any]:
    """The messages and tools that precede the task, from each environment's first episode."""
    found: dict[str, Any] = {}
    paths = (run.folder / name for name in ("trees.jsonl", "validation_trees.jsonl"))
    for tree in (tree for path in paths if path.exists() for tree in read_trees(path)):
        if first := next((root for root in tree.roots if root.prompt), None):
            messages, tools = renderer.template.wires(first.prompt[:-1], offered(first))
            found.setdefault(tree.task.get(ENV, ""), {"messages": messages, "tools": list(tools)})
        if len(found) == max(1, len(run.config["mix"])):
            break
    if not found:
        raise UsageError(f"{run.folder} has no trees, so its prompt is not known.")
    return {"call_syntax": renderer.template.syntax.name, **found.get("", {"by_env": found})}
