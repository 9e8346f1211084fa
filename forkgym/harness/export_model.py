"""A trained model as one folder that a server can load, with how it was prompted."""

import shlex
import shutil
from pathlib import Path
from typing import Any

from forkgym.agents.renderer import Renderer
from forkgym.core.errors import UsageError, require
from forkgym.core.task import ENV
from forkgym.core.tree import offered
from forkgym.core.tree_format import read_trees
from forkgym.engine.settings import Compute, Learning
from forkgym.harness import files, run_folder, sources
from forkgym.harness.stored_run import StoredRun

_PARSERS = {"hermes": "hermes", "xml": "qwen3_xml", "json": "llama3_json"}
_KEPT = {"max_turns", "max_episode_tokens", "max_context", "sampling", "context", "cue"}


def write(run: StoredRun, checkpoint: Path, out: Path) -> str:
    """Returns the command that serves it."""
    if not out.name or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise UsageError(f"{out} exists already. Give another --out.")
    require("train", "Exporting a model", "torch", "transformers", "peft")
    from forkgym.engine.weights import load_model, save_weights

    # Any other environment's name gives the run's settings without its environment.
    config, _ = sources.eval_config({}, {"model": str(checkpoint), "env": "none"})
    renderer = Renderer.load(config.model, config.chat)
    # As for training all weights: merged, and in float32, which rounds no small update away.
    model = load_model(config.model, Compute(device="cpu"), Learning(lora_rank=0))
    prompts = _prompts(run, renderer)
    sampling, template = config.sampling, renderer.template
    draft = out.with_name(f".{out.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    save_weights(model, draft)
    # Written into the template, since a server would not pass them.
    variables = "".join(f"{{%- set {k} = {v!r} -%}}" for k, v in config.chat.template_args.items())
    renderer.tokenizer.chat_template = variables + renderer.tokenizer.chat_template
    renderer.tokenizer.save_pretrained(draft)
    # A server takes these as its defaults, so none of the base model's may stay.
    files.replace_json(
        draft / "generation_config.json",
        {
            "eos_token_id": renderer.stop_ids,
            "max_new_tokens": sampling.max_tokens,
            "do_sample": bool(sampling.temperature),
            **sampling.model_dump(include={"temperature", "top_p", "top_k", "repetition_penalty"}),
        },
    )
    chat = config.chat.model_dump(exclude={"template", "template_args"})
    settings = config.model_dump(mode="json", include=_KEPT) | {"chat": chat}
    agent = {"format": run_folder.FORMAT, "settings": settings, **prompts}
    agent["environment"] = {key: run.config[key] for key in ("env", "env_args", "wrappers")}
    files.replace_json(draft / sources.AGENT, agent)
    draft.replace(out)
    parser = template.native and _PARSERS.get(template.syntax.name)
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", parser] if parser else []
    return shlex.join(["vllm", "serve", str(out), *flags])


def _prompts(run: StoredRun, renderer: Renderer) -> dict[str, Any]:
    """What comes before the task, as in the first episode of each environment."""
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
