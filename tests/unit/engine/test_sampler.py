import asyncio
import copy
import random
import sys
import threading
from collections import Counter, deque

import numpy as np
import peft
import pytest
import torch

import forkgym
from forkgym.core.concurrency import Worker
from forkgym.core.sampling import Sampling
from forkgym.engine import decoding, drafts, jobs, prepacked, trie_decoder
from forkgym.engine.jobs import Job
from forkgym.engine.network import Network
from forkgym.engine.sampler import LocalSampler
from forkgym.engine.token_choice import choose
from tests.support import kit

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
    [("Llama", {}), ("Qwen2", {}), ("Qwen3", {}), *kit.SLIDING.items(), *kit.UNPACKABLE.items()],
)
def test_log_probabilities_are_the_models_after_the_temperature(family, options):
    model, passes = kit.model(family, **options), []
    local = sampler(model)
    with model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1)):
        completions = sample(local, PROMPTS, temperature=0.6)
    assert_scores_match(model, PROMPTS, completions, 0.6)
    assert len(passes) == 12  # all sequences in one batch


@pytest.mark.parametrize("cache_tokens", [150, 10_000])
@pytest.mark.parametrize("family", ["Llama", "Olmo3", "Qwen3_5Text"])
def test_episodes_that_come_and_go_and_fork_get_the_models_own_probabilities(
    family, cache_tokens, monkeypatch
):
    # So that prompts take several passes, and rows fall into groups with common prefixes.
    monkeypatch.setitem(jobs.PROMPT_TOKENS_PER_PASS, "cpu", 20)
    monkeypatch.setattr(trie_decoder, "TOKENS_PER_PIECE", 7)
    monkeypatch.setitem(decoding.CALL_BYTES, "cpu", 512)
    monkeypatch.setitem(decoding.GATHER_BYTES, "cpu", 128 * 60)
    model = kit.model(family, **(kit.SLIDING | kit.UNPACKABLE).get(family, {}))
    local, rng, seen = sampler(model, cache_gb=cache_tokens * 256 / 2**30), random.Random(0), []

    async def episode(ids, turns):
        sampling = Sampling(max_tokens=rng.randint(1, 8), temperature=0.5)
        reply = await local.complete(ids, sampling, seed=rng.randrange(1000), stop_ids=())
        seen.append((ids, reply))
        for _ in range(rng.randint(1, 2) if turns else 0):
            kept = reply.ids[: rng.choice([2, 99])]
            group.create_task(episode(ids + kept + rng.choices(range(3), k=6), turns - 1))

    async def run():
        async with group:
            for task in range(3):
                for _ in range(3):
                    group.create_task(episode([1] * 9 + [task] * 15, 3))

    group = asyncio.TaskGroup()
    asyncio.run(run())
    assert len(seen) > 40
    assert_scores_match(model, *zip(*seen, strict=True), 0.5)


def test_the_hosts_work_for_a_token_does_not_grow_with_the_contexts():
    def python_lines(length):
        local, count = sampler(kit.model()), 0
        prompts = [[row] * length for row in range(4)]

        def trace(frame, event, _):
            nonlocal count
            count += 1
            return trace if "forkgym" in frame.f_code.co_filename else None

        sample(local, prompts, max_tokens=1)
        asyncio.run(local._worker.call(sys.settrace, trace))
        sample(local, prompts, max_tokens=10)
        return count

    assert python_lines(1500) < 1.05 * python_lines(15)


def test_float32_masters_are_sampled_in_bfloat16_and_renewed_after_an_update():
    model = kit.model(initializer_range=0.1)
    local = LocalSampler(Network(model, dtype=torch.bfloat16), Worker(), str)
    for version in range(2):
        for prompt, reply in zip(PROMPTS, sample(local, PROMPTS), strict=True):
            gaps = kit.plain_logprobs(model, prompt, reply.ids) - torch.tensor(reply.logprobs)
            assert 1e-5 < gaps.abs().mean() < 0.03
        model.lm_head.weight.data.neg_()
        local.network.version = version + 1


def test_a_repetition_penalty_covers_the_prompt_and_the_reply_as_in_transformers():
    model, prompt = kit.model(), PROMPTS[0]
    (reply,) = sample(sampler(model), [prompt], temperature=0, repetition_penalty=3, max_tokens=30)
    options = {"do_sample": False, "repetition_penalty": 3.0, "max_new_tokens": 30}
    assert prompt + reply.ids == model.generate(torch.tensor([prompt]), **options)[0].tolist()


def drawn(logits, sampling, count):
    """So many tokens after the prompt `[0]`."""
    rng = np.random.default_rng(0)
    batch = [Job(np.array([0]), sampling, (), rng, None) for _ in range(count)]
    return [choice.token for choice in choose(logits[None], [batch]).values()]


def test_batching_and_a_full_cache_change_no_token():
    model = kit.model()
    together = [c.ids for c in sample(sampler(model), PROMPTS)]
    alone = [sample(sampler(model), [p], first_seed=i)[0].ids for i, p in enumerate(PROMPTS)]
    cramped = sampler(model, cache_gb=60 * 256 / 2**30)
    assert together == alone == [c.ids for c in sample(cramped, PROMPTS)]
    assert together[0] != together[1]
    assert cramped._decoder.cache.size <= 60


@pytest.mark.parametrize("family", ["Llama", "Qwen3_5Text"])
def test_a_reply_that_outgrows_its_reservation_has_the_same_tokens(family, monkeypatch):
    model = kit.model(family, **kit.UNPACKABLE.get(family, {}))
    settings = {"max_tokens": 21, "repetition_penalty": 1.3}
    whole = sample(sampler(model), PROMPTS, **settings)
    monkeypatch.setattr("forkgym.engine.sampler.FIRST_RESERVATION", 3)
    for one, other in zip(whole, sample(sampler(model), PROMPTS, **settings), strict=True):
        assert one.ids == other.ids and one.logprobs == pytest.approx(other.logprobs, abs=1e-4)


def test_short_replies_share_a_batch_although_their_budgets_exceed_the_cache():
    model, passes = kit.model(), []
    local = sampler(model, cache_gb=4096 * 256 / 2**30)
    with model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1)):
        sample(local, PROMPTS, stop_ids=range(64), max_tokens=8192)
    assert len(passes) == 1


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
    prompts = [*PROMPTS, [*range(50)] * 3]  # a long prompt is not read from the 16-bit weights
    completions = sample(local, prompts)
    assert_scores_match(model, prompts, completions)
    assert set(completions[0].versions) == {1}


def test_an_update_to_the_adapter_of_a_bfloat16_model_is_sampled_at_once(monkeypatch):
    if not (prepacked.HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        pytest.skip("oneDNN has no bfloat16 on this CPU")
    monkeypatch.setattr(prepacked, "cpu_multiplies_bfloat16", lambda: True)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear")
    model = peft.get_peft_model(kit.model(initializer_range=0.1).bfloat16(), config)
    before = copy.deepcopy(model).float()
    local = sampler(model)
    assert local._prepacked._layers
    sample(local, PROMPTS)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    local.network.version += 1
    replies = sample(local, PROMPTS)

    def mean_gap(exact):
        gaps = [
            kit.plain_logprobs(exact, prompt, reply.ids) - torch.tensor(reply.logprobs)
            for prompt, reply in zip(PROMPTS, replies, strict=True)
        ]
        return torch.cat(gaps).abs().mean()

    assert mean_gap(copy.deepcopy(model).float()) < 0.03 < mean_gap(before)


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
    counts = Counter(drawn(logits, Sampling(**settings), 20_000))
    assert [counts[token] / 20_000 for token in range(4)] == pytest.approx(shares, abs=0.012)
    assert all(shares[token] for token in counts)


def test_rounding_noise_changes_no_token_of_a_large_vocabulary():
    torch.manual_seed(0)
    logits = torch.randn(50_000)
    logits[0] = 11
    noisy = logits + 1e-5 * torch.randn(50_000)
    noisy[0] += 2e-5
    tokens = [drawn(each, Sampling(), 1000) for each in (logits, noisy)]
    assert tokens[0] == tokens[1] and len(set(tokens[0])) > 400


def test_the_weights_are_packed_on_the_models_own_thread(letters, monkeypatch):
    threads = set()
    for name, function in (("_halved", prepacked._halved), ("_merged", prepacked._merged)):
        noting = lambda layer, f=function: threads.add(threading.get_ident()) or f(layer)  # noqa: E731
        monkeypatch.setattr(prepacked, name, noting)
    forkgym.evaluate(**letters, limit=1)
    assert len(threads) == 1


@pytest.mark.parametrize(
    ("ids", "most", "expected"),
    [
        ([1, 2, 3, 4, 5], 9, []),
        ([1, 2, 7, 1, 2], 9, []),
        ([1, 2, 3, 7, 8, 1, 2, 3], 9, [7]),
        ([1, 2, 3, 4, 7, 8, 9, 2, 3, 4, 6, 1, 2, 3, 4], 9, [7, 8]),  # the longer match wins
        ([1, 2, 3, 7, 1, 2, 3, 8, 1, 2, 3], 9, [8]),  # and among equal ones, the later
        ([1, 2, 3, 4, 7, 8, 1, 2, 3, 4], 1, [7]),
        ([1, 2, 3, 7, 1, 2, 3], 0, []),
    ],
)
def test_a_draft_is_what_followed_the_same_ending_before(ids, most, expected):
    assert drafts.draft(np.array(ids), most) == expected


def test_nothing_is_guessed_where_the_context_outweighs_the_weights():
    model = kit.model()
    model.lm_head.bias = torch.nn.Parameter(torch.where(torch.arange(64) == 1, 0.0, -30.0))
    for length, is_guessed in ((20, True), (1000, False)):
        local, passes = sampler(model), []
        with model.get_input_embeddings().register_forward_hook(lambda *_, p=passes: p.append(1)):
            sample(local, [[1] * length])
        assert (len(passes) < 12) == is_guessed


@pytest.mark.parametrize("can_merge", [True, False])
def test_rows_with_a_long_common_prefix_gather_no_more_than_the_limit(can_merge, monkeypatch):
    monkeypatch.setitem(decoding.CALL_BYTES, "cpu", 1)
    monkeypatch.setitem(decoding.GATHER_BYTES, "cpu", 250)
    paths = [np.array([*range(100), 100 + row], dtype=np.int32) for row in range(8)]
    batch = decoding.DecodeBatch(paths, 101, torch.device("cpu"), key_bytes=1)
    sizes, gather = [], decoding.gathered

    def gathered(pool, slots, *rows):
        sizes.append(len(slots))
        return gather(pool, slots, *rows)

    monkeypatch.setattr(decoding, "gathered", gathered)
    pool = torch.randn(108, 1, 4)
    batch.kernel(None, torch.float32, can_merge=can_merge)(torch.randn(8, 1, 4), pool, pool, None)
    assert 100 <= max(sizes) <= 250


@pytest.mark.parametrize("cache_tokens", [90, 10_000])
@pytest.mark.parametrize("family", ["Llama", "Olmo3"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0}, {"repetition_penalty": 1.5, "top_logprobs": 2}, {"stop": ["<1><1>"]}],
)
def test_guessed_tokens_save_passes_and_change_no_reply(
    family, cache_tokens, settings, monkeypatch
):
    # With two tokens to choose from, many guesses are right, and many wrong.
    model = kit.model(family, **kit.SLIDING.get(family, {}))
    model.lm_head.bias = torch.nn.Parameter(torch.where(torch.arange(64) < 2, 0.0, -30.0))
    prompts = [[0, 1, 1, 0, 0, 0, 1] * 2] * 2 + [[1, 0] * 5]

    def two_turns():
        local, passes = sampler(model, cache_gb=cache_tokens * 256 / 2**30), []
        with model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1)):
            first = sample(local, prompts, max_tokens=20, **settings)
            later = [ids + reply.ids + [0] for ids, reply in zip(prompts, first, strict=True)]
            replies = first + sample(local, later, first_seed=9, max_tokens=20, **settings)
        assert local._decoder.cache.size <= cache_tokens
        local._decoder.step(deque())
        assert local._decoder.cache.in_use == 0
        return replies, len(passes)

    guessed, passes = two_turns()
    monkeypatch.setitem(drafts.MOST_ROWS, "cpu", 0)
    plain, plain_passes = two_turns()
    assert passes < plain_passes
    for one, other in zip(guessed, plain, strict=True):
        assert (one.ids, one.stopped) == (other.ids, other.stopped)
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)
