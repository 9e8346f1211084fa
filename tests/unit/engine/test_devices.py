"""Tensors stay on the model's device, and the inner loops never wait for it.

The device is faked on the CPU, in another process: see `fake_device.py`.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from forkgym.algos.recipes import RECIPES
from tests.support import on_fake_device, recipes

ENGINE_SETTINGS = {
    "adapters in bfloat16": {"compute": {"dtype": "bfloat16"}},
    "full weights in bfloat16": {"compute": {"dtype": "bfloat16"}, "learner": {"lora_rank": 0}},
    "recomputed": {"learner": {"recompute": True}},
    "several passes": {"learner": {"pack_tokens": 200}},
    "unpacked": {"compute": {"packing": False}},
}


@pytest.fixture(scope="module")
def elsewhere():
    """Call a function of `on_fake_device` in its process."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, initializer=on_fake_device.start) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture
def step(toy, tmp_path):
    own = {"steps": 1, "tasks_per_step": 2, "validation": {"tasks": 0}, "out": tmp_path / "run"}
    return toy | own | {"learner": {"lora_rank": 2}, "compute": {"dtype": "float32"}}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_keeps_its_tensors_on_the_device(elsewhere, step, recipe, request):
    settings = step | recipes.to_step(recipe, request)
    summary, reads = elsewhere(on_fake_device.train, settings)
    assert summary["updates"] > 0
    assert reads > 0, "the model was not on the device"


@pytest.mark.parametrize("settings", ENGINE_SETTINGS.values(), ids=ENGINE_SETTINGS)
def test_so_does_each_path_of_the_engine(elsewhere, step, settings):
    summary, _ = elsewhere(on_fake_device.train, step | {"algo": "grpo"} | settings)
    assert summary["updates"] == 1


def test_so_does_a_resumed_run_with_a_critic(elsewhere, step):
    settings = step | {"algo": "ppo"} | recipes.FIRST_STEP["ppo"]
    for steps in (1, 2):
        summary, _ = elsewhere(on_fake_device.train, settings | {"steps": steps})
    assert summary["updates"] == 2


@pytest.mark.parametrize(
    "train",
    [
        on_fake_device.train_with_a_mistake_in_the_loss,
        on_fake_device.train_with_a_mistake_in_the_engine,
    ],
)
def test_a_tensor_left_on_the_host_is_caught(elsewhere, step, train):
    with pytest.raises(Exception, match="on the same device"):
        elsewhere(train, step)


def _recipes_with_distinct_losses():
    # Direct-OPD's teacher runs before the student, and each of its passes stores on the host.
    known = {recipe: parts for recipe, parts in RECIPES.items() if recipe != "direct_opd"}
    return list({repr(parts["loss"]): recipe for recipe, parts in known.items()}.values())


@pytest.mark.parametrize("recipe", _recipes_with_distinct_losses())
def test_an_update_reads_no_more_from_the_device_for_more_passes(elsewhere, recipe):
    few_passes, few_reads = elsewhere(on_fake_device.reads_in_an_update, recipe, 1000)
    many_passes, many_reads = elsewhere(on_fake_device.reads_in_an_update, recipe, 16)
    assert many_passes >= few_passes + 3
    assert many_reads <= few_reads


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 0},
        {"top_p": 0.9, "top_k": 9, "repetition_penalty": 1.2, "top_logprobs": 2},
    ],
    ids=["plain", "greedy", "reshaped"],
)
@pytest.mark.parametrize("packing", [True, False], ids=["packed", "unpacked"])
def test_the_sampler_reads_no_more_for_more_sequences(elsewhere, packing, sampling):
    sampling = sampling | {"max_tokens": 4}
    one = elsewhere(on_fake_device.reads_in_sampling, packing, sampling, 1)
    many = elsewhere(on_fake_device.reads_in_sampling, packing, sampling, 8)
    assert many.total() >= 4
    assert many == one


def test_adams_moments_leave_a_shared_card_between_updates_and_change_nothing(elsewhere):
    alone, places_alone = elsewhere(on_fake_device.take_turns, False)
    shared, places_shared = elsewhere(on_fake_device.take_turns, True)
    assert (places_alone, places_shared) == ({on_fake_device.DEVICE}, {"cpu"})
    assert shared == alone
