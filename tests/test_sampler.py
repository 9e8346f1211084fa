import asyncio
import threading
from collections import Counter

import numpy as np
import peft
import pytest
import torch

import forkgym
from forkgym.core.concurrency import Worker
from forkgym.core.sampling import Sampling
from forkgym.engine import cpu_linear
from forkgym.engine.choosing import choose
from forkgym.engine.network import Network
from forkgym.engine.sampler import LocalSampler
from tests import kit

PROMPTS = [[1, 2, 3] * 5 + tail for tail in ([], [], [4], [4, 5, 6], [7, 8])] + [[9], [1, 2]]


def sampler(model, **options):
    return LocalSampler(
        Network(model), Worker(), lambda ids: "".join(f"<{i}>" for i in ids), **options
    )


def sample(sampler, prompts, stop_ids=(), first_seed=0, **sampling):
    async def run():
        settings = Sampling(**{"max_tokens": 12} | sampling)
        return await asyncio.gather(
            *(
                sampler.complete(ids, settings, seed=seed, stop_ids=stop_ids)
                for seed, ids in enumerate(prompts, first_seed)
            )
        )

    return asyncio.run(run())


def assert_scores_match(model, prompts, completions, temperature=1.0):
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = kit.plain_logprobs(model, prompt, completion.ids, temperature)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [("Llama", {}), ("Qwen2", {}), ("Qwen3", {}), ("Mistral", {"sliding_window": 12})],
)
def test_log_probabilities_are_the_models_after_the_temperature(family, options):
    model = kit.model(family, **options)
    assert_scores_match(model, PROMPTS, sample(sampler(model), PROMPTS, temperature=0.6), 0.6)


def test_batching_and_a_full_cache_change_no_token():
    model = kit.model()
    together = [c.ids for c in sample(sampler(model), PROMPTS)]
    alone = [sample(sampler(model), [p], first_seed=i)[0].ids for i, p in enumerate(PROMPTS)]
    cramped = sampler(model, cache_gb=60 * 256 / 2**30)
    assert together == alone == [c.ids for c in sample(cramped, PROMPTS)]
    assert together[0] != together[1]
    assert len(cramped._trie) <= 60


def test_a_prefix_is_computed_once_across_calls():
    local = sampler(kit.model())
    prompt = list(range(50))
    first = sample(local, [prompt] * 8, max_tokens=1)[0]
    assert local.computed_tokens == 50
    sample(local, [[*prompt, *first.ids, 1, 2]], max_tokens=1)
    assert local.computed_tokens == 53


@pytest.mark.parametrize("published", [torch.float32, torch.bfloat16])
def test_an_update_to_the_adapter_is_sampled_at_once(published):
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear")
    model = peft.get_peft_model(kit.model().to(published).float(), config)
    local = sampler(model)
    if "fbgemm" in torch.backends.quantized.supported_engines:
        halved = {half is not None for half in local._prepacked._halves.values()}
        assert halved == {published == torch.bfloat16}
    sample(local, PROMPTS)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    local.network.version += 1
    completions = sample(local, PROMPTS)
    assert_scores_match(model, PROMPTS, completions)
    assert set(completions[0].versions) == {1}


def test_what_ends_a_completion():
    local = sampler(kit.model())
    (free,) = sample(local, [[1]])
    assert (len(free.ids), free.stopped) == (12, False)
    end = free.ids.index(free.ids[4]) + 1
    for how in ({"stop_ids": [free.ids[4]]}, {"stop": [f"<{free.ids[4]}>"]}):
        (stopped,) = sample(local, [[1]], **how)
        assert (stopped.ids, stopped.stopped) == (free.ids[:end], True)


def test_a_failed_pass_leaves_no_trace_in_the_cache():
    model = kit.model()
    local = sampler(model)
    with pytest.raises(IndexError):
        sample(local, [[*PROMPTS[0], 999]])
    assert_scores_match(model, PROMPTS, sample(local, PROMPTS))


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, [p * p / 0.365 for p in (0.5, 0.3, 0.15, 0.05)]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.7}, [0.625, 0.375, 0, 0]),
        ({"min_p": 0.5}, [0.625, 0.375, 0, 0]),
        ({"repetition_penalty": 2}, [p / 0.75 for p in (0.25, 0.3, 0.15, 0.05)]),
    ],
)
def test_tokens_follow_the_shaped_distribution(settings, shares):
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log()
    choices = choose(logits, [0], Sampling(**settings), [np.random.default_rng(0)] * 20_000)
    counts = Counter(choice.token for choice in choices)
    assert [counts[token] / 20_000 for token in range(4)] == pytest.approx(shares, abs=0.012)
    assert all(shares[token] for token in counts)


def test_rounding_noise_changes_no_token_of_a_large_vocabulary():
    torch.manual_seed(0)
    logits = torch.randn(50_000)
    logits[0] = 11
    noisy = logits + 1e-5 * torch.randn(50_000)
    noisy[0] += 2e-5
    tokens = [
        [c.token for c in choose(each, [0], Sampling(), [np.random.default_rng(0)] * 1000)]
        for each in (logits, noisy)
    ]
    assert tokens[0] == tokens[1] and len(set(tokens[0])) > 400


def test_the_weights_are_packed_on_the_models_own_thread(letters, monkeypatch):
    threads = set()
    for name, function in (("_halved", cpu_linear._halved), ("_prepack", cpu_linear._prepack)):
        noting = lambda layer, f=function: threads.add(threading.get_ident()) or f(layer)  # noqa: E731
        monkeypatch.setattr(cpu_linear, name, noting)
    forkgym.evaluate(**letters, limit=1)
    assert len(threads) == 1
