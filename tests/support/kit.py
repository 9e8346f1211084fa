"""Tiny real models and tokenizers, and builders that several test files use."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from forkgym import Message, Task, ToolCall
from forkgym.core.sampling import Completion
from forkgym.core.tree import Tree, Turn
from forkgym.envs.registry import registered
from forkgym.harness.config.schema import Budgets
from forkgym.harness.rollout.rollouts import Rollouts
from tests.support import containers, swe

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("FORKGYM_SHARED", ROOT.parent / "shared"))
CHATML = (ROOT / "tests/templates/chatml.jinja").read_text()
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]
SANDBOX = pytest.mark.skipif(not shutil.which("bwrap"), reason="it needs bubblewrap")
ENVS = ROOT / "tests/support/envs.py"

# Options for `model`. A window is longer than the engine's probe, and shorter than random trees.
_MIXED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
SLIDING = {
    "Mistral": {"sliding_window": 12},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    "Olmo3": _MIXED,
    "Gemma2": _MIXED | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    "Gemma3Text": _MIXED,
    "Gemma4Text": {
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 8,
        "initializer_range": 0.05,
    },
}
UNPACKABLE = {
    "Qwen3_5Text": {
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    },
    "GptOss": _MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "Gemma2": _MIXED | {"attn_logit_softcapping": 2.0},
    # Its window is in its mask alone, so only the config can tell.
    "Phimoe": {"sliding_window": 12, "num_local_experts": 2},
}


def shared(relative):
    if not (path := SHARED / relative).exists():
        pytest.skip(f"{path} is not here; set FORKGYM_SHARED")
    return path


def slow(case):
    return pytest.param(case, marks=pytest.mark.slow)


def routinely(cases, *routine):
    """The other cases are left to `make test-slow`."""
    return [case if case in routine else slow(case) for case in cases]


_SPECIAL_TOKEN = re.compile(
    r"<[|\uff5c][\w\u2581\"]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z][A-Z_]{3,}\]|</?assistant>|<\w+_of_turn>"
)
_OTHER_TOKEN = re.compile(r"</?(?:tool_call|tool_response|think|arg_key|arg_value)>")


def tokenizer(template=CHATML):
    """One token per byte, one for `he`, and the template's own control tokens."""
    vocabulary = {c: i for i, c in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "he"])}
    core = Tokenizer(models.BPE(vocabulary, [("h", "e")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|bos|>", eos_token="<|eos|>", chat_template=template
    )
    made.add_tokens(sorted(set(_SPECIAL_TOKEN.findall(template))), True)
    made.add_tokens(sorted(set(_OTHER_TOKEN.findall(template))))
    return made


def model(family="Llama", vocab_size=64, **options):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 2048,
        # Large weights, so that attending to a wrong token changes the result a lot.
        "initializer_range": 0.2,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    config = getattr(transformers, f"{family}Config")(vocab_size=vocab_size, **sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_model(folder, **options):
    made = tokenizer()
    made.save_pretrained(folder)
    model(vocab_size=len(made), **options).save_pretrained(folder)
    return str(folder)


def plain_logprobs(model, context, action, temperature=1.0):
    """The reference: one sequence through transformers, and nothing of forkgym's."""
    logits = model(torch.tensor([context + action], device=model.device)).logits[0]
    logprobs = (logits[len(context) - 1 : -1].float() / temperature).log_softmax(-1)
    return logprobs[range(len(action)), action]


def flat_tree(*episodes):
    """Each episode is a list of turns, given as a reward or as a dict of fields."""
    tree = Tree(Task(id="t"))
    for rank, turns in enumerate(episodes):
        last = None
        for fields in turns:
            fields = fields if isinstance(fields, dict) else {"reward": fields}
            usual = {"action_ids": [1, 2], "message": Message("assistant")}
            last = tree.add(Turn(parent=last, rank=0 if last else rank, **usual | fields))
        last.terminated = not last.done
    return tree


class Replies:
    """A sampler that says given texts, or ids, in order."""

    max_context = None

    def __init__(self, renderer, *replies):
        self.renderer, self.replies, self.prompts = renderer, list(replies), []

    async def complete(self, ids, sampling, *, seed, stop_ids):
        self.prompts.append(list(ids))
        said = self.replies.pop(0)
        if isinstance(said, str):
            said = self.renderer.tokenizer.encode(said, add_special_tokens=False)
            said.append(self.renderer.template.ends.answer)
        kept = said[: sampling.max_tokens]
        return Completion(kept, [-1.0] * len(kept), [0] * len(kept), stopped=kept == said)


class GivenValues:
    """A critic whose values are a function of the turn, and that only notes its targets."""

    seed = 0

    def __init__(self, value, beyond=None):
        self.value, self.targets, self.metrics = value, [], {}
        self.next_state = beyond or (lambda turn: None)

    async def values(self, turns):
        return {turn: [[value] for value in self.value(turn)] for turn in turns}

    async def fit(self, targets):
        self.targets = targets

    def report(self, **metrics):
        self.metrics |= metrics


def beginning(make_env):
    async def begin(task):
        return make_env(), task

    return begin


def grow(growth, make_env, policy, tasks=({},), seed=0, **budgets):
    async def run():
        async with Rollouts(beginning(make_env), policy, Budgets(**budgets), seed) as rollouts:
            return await growth([Task(task) for task in tasks], rollouts)

    return asyncio.run(run())


def command(*arguments):
    return [sys.executable, "-m", "forkgym", *map(str, arguments)]


def cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def episode(env, task, *replies):
    """Each step's result. A pair is a call: the tool's name and its arguments."""
    env.reset(seed=0, options={"task": task})
    return [env.step(call(*reply) if isinstance(reply, tuple) else reply) for reply in replies]


def call(name, arguments):
    return Message("assistant", tool_calls=(ToolCall(name, arguments),))


def env_args(id):
    """What a built-in environment cannot be made without."""
    if id == "forkgym/Retail-v0":
        return {"folder": str(shared("data/tau-bench/retail")), "user": "script"}
    if id == "forkgym/Tau2-v0":
        return {"folder": str(shared("data/tau2-bench")), "domain": "airline", "user": "script"}
    if id == "forkgym/MCP-v0":
        rows = [
            {
                "question": f"How many {item}?",
                "answer": units,
                "solution": [{"name": "count", "arguments": {"item": item}}],
            }
            for item, units in (("bolts", 12), ("nuts", 7))
        ]
        server = {"command": [sys.executable, str(ROOT / "tests/support/mcp_server.py")]}
        return {"server": server, "data": rows, "tools": ["count"], "safe_to_fork": True}
    if id == "forkgym/ColBench-v0":
        rows = [
            {
                "problem_description": f"Write {name}(price), which adds my usual charge.",
                "ground_truth": f"def {name}(price):\n    return price + {charge}",
                "test_cases": {"low": f"{name}(1)", "high": f"{name}(50)"},
            }
            for name, charge in (("with_postage", 4), ("with_tip", 7))
        ]
        return {"data": rows, "user": "script"}
    if id == "forkgym/SWE-v0":
        return {"data": [swe.row()]}
    if id == "forkgym/Terminal-v0":
        return containers.terminal_args()
    if id == "forkgym/MiniWoB-v0":
        return {"kinds": ["click-link"]}
    if id == "forkgym/ALFWorld-v0":
        return {"folder": str(shared("data/alfworld"))}
    if id == "forkgym/ScienceWorld-v0":
        return {"kinds": ["lifespan-longest-lived"]}
    return {}


def built_in_ids():
    """Less the adapters, which have no environment of their own."""
    own = (id for id, cls in registered.items() if ".adapters." not in cls.__module__)
    ids = (id for id in own if id.startswith("forkgym/"))
    return [pytest.param(id, marks=[pytest.mark.worlds] * ("World" in id)) for id in ids]
