import itertools
import json
import math
import re
from collections import Counter as Tally
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import forkgym
from forkgym import ForkgymError, UsageError
from forkgym.core.errors import MismatchError
from tests.support.envs import Counter
from tests.support.families import save_family
from tests.support.faulty_server import HANG, chat, serve


def evaluate(url, *prompts, **settings):
    rows = [{"prompt": prompt} for prompt in prompts or ["x"]]
    usual = {"env": Counter, "model": "m", "server": {"retries": 2}, "out": "run", "quiet": True}
    return forkgym.evaluate(data=rows, base_url=url, **usual | settings)


def test_failures_are_retried_within_bounds_and_then_counted_apart():
    attempts = Tally()

    def answer(path, body):
        attempts[prompt := body["messages"][-1]["content"]] += 1
        if prompt == "flaky":
            return {1: (429, "slow down"), 2: (500, "oops")}.get(attempts[prompt], chat("3"))
        replies = {"down": (500, "oops"), "silent": HANG, "aborted": chat("3", "abort")}
        return replies.get(prompt, {"choices": []})

    with serve(answer) as url:
        prompts = ("flaky", "down", "silent", "aborted", "garbled")
        summary = evaluate(url, *prompts, server={"retries": 2, "timeout": 1})
    assert attempts == {
        "flaky": 3,
        "down": 3 + 2,
        "silent": 3,
        "aborted": 3,
        "garbled": 1,
    }  # 2 controls
    assert (summary["episodes"], summary["errors"], summary["success_rate"]) == (5, 4, 1)
    assert summary["success_rate_with_errors"] == 0.2


def test_the_same_command_again_plays_only_the_tasks_in_error():
    asked, failing = [], {"a"}

    def answer(path, body):
        asked.append(body["messages"][-1]["content"])
        return (400, "oops") if asked[-1] in failing else chat("3")

    with serve(answer) as url:
        assert evaluate(url, "a", "b")["errors"] == 1
        asked.clear()
        failing.clear()
        assert evaluate(url, "a", "b")["errors"] == 0
    assert asked == ["a"]
    assert [tree.task["prompt"] for tree in forkgym.read_trees("run")] == ["a", "b"]


def test_a_run_with_nothing_but_errors_fails():
    with serve(lambda *_: (500, "out of memory")) as url, pytest.raises(ForkgymError) as caught:
        evaluate(url)
    assert "out of memory" in str(caught.value) and not isinstance(caught.value, UsageError)


def test_a_wrong_key_stops_the_run_and_is_stored_nowhere(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with serve(lambda *_: (401, "bad key sk-secret")) as url, pytest.raises(UsageError) as caught:
        evaluate(url, server={"api_key_env": "OPENAI_API_KEY"})
    assert "OPENAI_API_KEY" in str(caught.value) and "sk-secret" not in str(caught.value)
    assert not any("sk-secret" in path.read_text() for path in Path("run").iterdir())


def test_native_calls_are_replayed_as_an_endpoint_needs_them():
    bodies = []
    calls = [
        {"id": f"id{i}", "type": "function", "function": {"name": "add", "arguments": arguments}}
        for i, arguments in enumerate(['{"amount": 1}', '{"amount": ', '{"amount": 2}'])
    ]

    def answer(path, body):
        bodies.append(body)
        return chat(None, tool_calls=calls) if len(bodies) == 1 else chat("3")

    with serve(answer) as url:
        assert evaluate(url)["mean_reward"] == 1.5
    reply, *results = bodies[1]["messages"][2:]
    assert [json.loads(call["function"]["arguments"]) for call in reply["tool_calls"]] == [
        {"amount": 1},
        {},
        {"amount": 2},
    ]
    assert [(m["tool_call_id"], m["content"][:5]) for m in results] == [
        ("id0", "1"),
        ("id1", "Error"),
        ("id2", "3"),
    ]


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (chat("3", "length"), "turn_tokens"),
        ((400, "This model's maximum context length is 8 tokens."), "context"),
        (chat('<tool_call>{"name": "add", </tool_call>'), "max_turns"),
    ],
)
def test_what_is_not_a_final_answer(reply, reason):
    with serve(
        lambda _, body: reply if body["messages"][1]["content"] == "a" else chat("3")
    ) as url:
        summary = evaluate(url, "a", "b", max_turns=1)
    assert (summary["truncated_by"], summary["mean_reward"]) == ({reason: 1}, 0.5)


class FakeVllm:
    """Samples from the real tiny model, but can be made to ignore its adapter or a setting."""

    def __init__(self, base, fault=None):
        self.base, self.fault, self.bodies = base, fault, []
        self.models = {"m": AutoModelForCausalLM.from_pretrained(base)}
        self.listing = [{"id": "m", "root": base, "max_model_len": 512}]

    @torch.no_grad()
    def __call__(self, path, body):
        self.bodies.append(body)
        if path.endswith("/load_lora_adapter"):
            base = AutoModelForCausalLM.from_pretrained(self.base)
            self.models[body["lora_name"]] = peft.PeftModel.from_pretrained(base, body["lora_path"])
        if not path.endswith("/completions"):
            return {}
        model = self.models["m" if self.fault == "adapter" else body["model"]]
        rng, ids, logprobs = torch.Generator().manual_seed(body["seed"]), [], []
        for _ in range(1 if body["stop"] else body["max_tokens"]):
            logits = model(torch.tensor([body["prompt"] + ids])).logits[0, -1]
            shaped = (logits / (body["temperature"] or 1)).log_softmax(0)
            ids.append(shaped.exp().multinomial(1, generator=rng).item())
            reported = logits.log_softmax(0) if self.fault == "temperature" else shaped
            logprobs.append(
                None if self.fault == "null" and body["stop"] else reported[ids[-1]].item()
            )
        choice = {
            "token_ids": ids,
            "logprobs": {"token_logprobs": logprobs},
            "finish_reason": "stop",
        }
        return {"choices": [choice]}


def train(server, letters, **settings):
    letters["sampling"] |= {"temperature": 0.6, "stop": ["."]}
    with serve(server, server.listing) as url:
        options = {"steps": 2, "tasks_per_step": 2, "learner": {"lr": 1e-3}, "out": "run"}
        options["algo"] = "graph"  # one update a step, so that versions count steps
        return forkgym.train(**letters, base_url=url, **options | settings)


def test_a_server_that_ignores_the_temperature_fails_loudly(tiny, letters):
    with pytest.raises(MismatchError, match="processed_logprobs"):
        train(FakeVllm(tiny, "temperature"), letters)


def test_an_ignored_adapter_is_found_before_the_first_step_however_small_the_updates(tiny, letters):
    with pytest.raises(MismatchError, match="samples from the base model"):
        train(FakeVllm(tiny, "adapter"), letters, learner={"lr": 1e-9})
    assert not Path("run/metrics.jsonl").exists()


def test_an_adapter_that_vllm_would_apply_only_in_part_is_not_sent(letters):
    model = save_family(Path("model").resolve(), "deepseek_v3")
    learner = {"lora_modules": ["o_proj", "kv_b_proj"]}
    with pytest.raises(UsageError, match="covers kv_b_proj"):
        train(FakeVllm(model), letters | {"model": model}, learner=learner)


def test_the_trial_adapter_leaves_no_trace_in_the_weights(tiny, letters):
    summary = train(FakeVllm(tiny), letters, learner={"lr": 1e-9}, steps=1)
    weights = load_file(Path(summary["checkpoint"], "adapter_model.safetensors"))
    assert 0 < max(each.abs().max() for name, each in weights.items() if "lora_B" in name) < 2e-9


def test_a_server_that_begins_to_ignore_its_adapter_late_is_stopped_at_once(tiny, letters):
    class Forgetful(FakeVllm):
        def __call__(self, path, body):
            if body.get("lora_name", "").endswith("-v2"):
                self.fault = "adapter"
            return super().__call__(path, body)

    with pytest.raises(MismatchError, match="samples from the base model"):
        train(Forgetful(tiny), letters, steps=4)
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) == 2


def test_a_probe_that_is_far_off_is_followed_by_others_that_go_on_from_it(tiny, letters):
    probes = []

    class Unlucky(FakeVllm):
        def __call__(self, path, body):
            reply = super().__call__(path, body)
            if body.get("model", "").endswith("-v1") and not body["stop"]:
                (choice,) = reply["choices"]
                if not probes:
                    choice["logprobs"]["token_logprobs"][0] -= 5
                probes.append((body["prompt"], choice["token_ids"]))
            return reply

    assert train(Unlucky(tiny), letters)["updates"] == 2
    assert len(probes) == 3  # two innocent probes outvote the first
    for (prompt, reply), (next_prompt, _) in itertools.pairwise(probes):
        assert next_prompt == prompt + reply


def test_settings_are_all_sent_adapters_are_renamed_and_null_logprobs_are_counted(tiny, letters):
    server = FakeVllm(tiny, "null")
    train(server, letters)
    settings = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
    assert all(settings <= body.keys() for body in server.bodies if "prompt" in body)
    names = [body["lora_name"] for body in server.bodies if "lora_path" in body]
    assert [re.sub(".*-", "", name) for name in names] == ["v0", "v0", "v1", "v2"]  # after a trial
    for tree in forkgym.read_trees("run"):
        assert settings <= tree.meta["sampling"].keys()
        assert {(*t.versions, *t.logprobs) for t in tree.turns()} == {(tree.meta["step"] - 1, None)}
    row = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert row["missing_logprobs"] == row["trained_tokens"] > 0


def test_a_server_with_another_model_is_refused(tiny):
    listing = [{"id": "m", "root": "other/model", "max_model_len": 512}]
    with serve(None, listing) as url, pytest.raises(UsageError, match="other/model"):
        evaluate(url, model=tiny, backend="vllm")


def test_an_adapter_that_is_ignored_is_not_evaluated(tiny, letters):
    forkgym.train(**letters, steps=2, learner={"lr": 1e-2}, out="run")
    server = FakeVllm(tiny, "adapter")
    with serve(server, server.listing) as url, pytest.raises(MismatchError, match="base model"):
        forkgym.evaluate(model="run", backend="vllm", base_url=url, sampling={"stop": []})


def test_an_adapter_is_evaluated_although_the_model_is_sure_of_its_reply(tiny, letters):
    def answer(path, body):
        """Of two tokens, both models all but always take the first."""
        if not path.endswith("/completions"):
            return {}
        margin = 14 if body["model"] == "m" else 16
        logprob = -math.log1p(math.exp(-margin / (body["temperature"] or 1)))
        choice = {"token_ids": [65], "logprobs": {"token_logprobs": [logprob]}}
        return {"choices": [choice | {"finish_reason": "stop"}]}

    forkgym.train(**letters, steps=1, out="run")
    with serve(answer, FakeVllm(tiny).listing) as url:
        settings = {"limit": 2, "sampling": {"stop": []}, "quiet": True}
        summary = forkgym.evaluate(model="run", backend="vllm", base_url=url, **settings)
    assert (summary["episodes"], summary["errors"]) == (2, 0)


def test_a_folder_of_the_same_name_is_another_model(tiny):
    listing = [{"id": "m", "root": f"/elsewhere/{Path(tiny).name}", "max_model_len": 512}]
    with serve(None, listing) as url, pytest.raises(UsageError, match="elsewhere"):
        evaluate(url, model=tiny, backend="vllm")


OWN_SYNC = """
from pathlib import Path

class Own:
    def stage(self, weights):
        weights.save(Path("staged", weights.folder.name))

    async def load(self, server, weights):
        await server.use_adapter(Path("staged", {name}), weights.version)
"""


def test_a_weight_sync_of_ones_own_carries_the_weights(tiny, letters):
    Path("sync.py").write_text(OWN_SYNC.format(name="weights.folder.name"))
    server = FakeVllm(tiny)
    assert train(server, letters, vllm={"weight_sync": "sync.py:Own"})["updates"] == 2
    loaded = [Path(body["lora_path"]) for body in server.bodies if "lora_path" in body]
    assert loaded == [Path("staged", name).resolve() for name in ("trial", "v0", "v1", "v2")]


def test_a_weight_sync_that_sends_the_wrong_weights_is_caught(tiny, letters):
    Path("sync.py").write_text(OWN_SYNC.format(name="'trial'"))
    with pytest.raises(MismatchError):
        train(FakeVllm(tiny), letters, vllm={"weight_sync": "sync.py:Own"})
