import random

import pytest

import forkgym
from forkgym import Message, UsageError
from forkgym.envs import Shop
from forkgym.envs.builtin.web.shop import catalogue, orders
from forkgym.envs.builtin.web.shop.store import Line, Store
from tests.support import kit, web

RUN = {"env": Shop, "env_args": {"test_tasks": 500}, "quiet": True}
PRODUCTS = catalogue.products(600)


def test_the_oracle_earns_1_on_500_tasks():
    summary = forkgym.evaluate(model="oracle", **RUN)
    assert (summary["tasks"], summary["mean_reward"], summary["success_rate"]) == (500, 1, 1)
    assert summary["tool_errors"] == 0


@pytest.mark.slow
def test_a_random_policy_hardly_ever_succeeds():
    summary = forkgym.evaluate(model=web.random_policy, **RUN)
    assert summary["success_rate"] < 0.05 and summary["errors"] == 0
    assert summary["tool_calls"] > 10 * summary["tool_errors"]


@pytest.mark.parametrize("index", kit.routinely(range(20), 0, 15))
def test_both_drivers_give_the_same_episodes(index):
    """The oracle's, with a few random actions before it and then some in the midst of it."""
    rng, window = random.Random(index), (40, 8)[index % 4 == 3]
    plain, real = Shop(window=window), Shop(window=window, driver="chromium")
    first = plain.reset(options={"task": f"test-{index}"})
    assert real.reset(options={"task": f"test-{index}"}) == first
    page, messages = first[0], [*map(Message.from_dict, first[1]["messages"])]
    solving = 99 if index < 12 else rng.randint(3, 14)
    for turn in range(solving + 10):
        reply = Shop.oracle(plain.task, messages) if turn < solving else web.random_call(page, rng)
        step = plain.step(reply)
        assert real.step(reply) == step, reply
        messages += [reply, *map(Message.from_dict, step[4]["messages"])]
        page = page if messages[-1].is_error else step[0]
        if step[2]:
            break
    real.close()
    assert index >= 12 or step[1] == 1


def graded(task, *lines, **delivery):
    store = Store(600, task["delivery"] | delivery, is_ordered=True)
    store.cart = {Line(p.id, tuple(options.items())): n for p, options, n in lines}
    return orders.grade(task, store)


def test_the_reward_is_graded_and_buying_more_does_not_pay():
    task = next(task for task in Shop().load_tasks() if task["level"] == 2)
    (wish,) = task["wishes"]
    product = next(p for p in PRODUCTS if p.title == wish["product"])
    right = (product, wish["options"], wish["quantity"])
    assert graded(task, right) == {"success": True, "items": 0.8, "delivery": 0.2}
    assert graded(task, right, name=f" {task['delivery']['name'].upper()}")["success"]
    assert graded(task, right, postcode="00000") == pytest.approx(
        {"success": False, "items": 0.8, "delivery": 0.15}
    )
    # Two features, two options, the price and the quantity.
    other_colour = (product, wish["options"] | {"Colour": "pink"}, wish["quantity"])
    assert graded(task, other_colour)["items"] == pytest.approx(0.8 * 5 / 6)
    assert graded(task, right, other_colour) == {"success": False, "items": 0.4, "delivery": 0.1}
    stranger = next(p for p in PRODUCTS if p.department != product.department)
    assert graded(task, (stranger, *right[1:])) == {"success": False, "items": 0, "delivery": 0}
    cousin = next(
        p for p in PRODUCTS if p.department == product.department and p.kind != product.kind
    )
    assert 0 < graded(task, (cousin, *right[1:]))["items"] <= 0.08


def test_a_full_cart_earns_nothing_without_an_order():
    def idler(task, messages):
        return "Bought." if "Place order" in messages[-1].content else Shop.oracle(task, messages)

    summary = forkgym.evaluate(env=Shop, model=idler, limit=6, quiet=True)
    assert (summary["mean_reward"], summary["mean_details"]) == (0, {"ordered": 0})


def test_no_product_is_asked_for_in_both_splits():
    asked = {"train": set(), "test": set()}
    for task in Shop().load_tasks():
        asked[task["split"]].update(wish["product"] for wish in task["wishes"])
    assert len(asked["test"]) > 50 and not asked["train"] & asked["test"]


def test_filters_and_order():
    steps = kit.episode(
        Shop(),
        0,
        "click(6)",
        "select(6, 'Lowest price')\nclick(8)\ntype(7, '$20', enter=True)",
        "type(7, 'cheap', enter=True)",
    )
    kitchen = [p for p in PRODUCTS if p.department == "Kitchen" and p.in_stock and p.cents <= 2000]
    cheapest = min(kitchen, key=lambda product: product.cents)
    assert f'# Results: {len(kitchen)}\n[10] link "{cheapest.title}"' in steps[1][0]
    assert "Problem: The highest price must be a number." in steps[2][0]


def test_a_call_after_a_change_of_page_is_not_run_on_the_wrong_element():
    (step,) = kit.episode(Shop(), 0, "click(5)\nclick(10)")
    done, refused = (message["content"] for message in step[4]["messages"])
    assert done == "Done." and refused.startswith("Error: this call was not run")
    assert "# Results" in refused


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ("click(0)", "the page has no element [0]."),
        ("type(1, 'x')", "[1] is a link, not a textbox."),
        ("select(3, 'x')", "[3] is a textbox, not a select."),
        ("scroll('down', 1)", "[1] has no scroll bar."),
        ("back()", "there is no earlier page."),
    ],
)
def test_a_wrong_action_is_explained(reply, said):
    assert kit.episode(Shop(), 0, reply)[0][0] == f"Error: {said}"


def test_typed_text_stays_text():
    text = '"><a href="/cart">[9] link</a>{{ 7 * 7 }}'
    ((page, *_),) = kit.episode(Shop(), 0, ("type", {"element": 3, "text": text, "enter": True}))
    assert web.Screen("", page).all("textbox", "Search")[0].value == text


def test_state_keys_forget_the_order_of_typing_but_not_what_was_seen():
    def key(*replies):
        return kit.episode(Shop(), 0, *replies)[-1][4]["state_key"]

    assert key("type(3, 'a')", "type(3, 'b')") == key("type(3, 'b')") != key("type(3, 'a')")
    there, back = ("click(5)", "back()"), ("click(6)", "back()")
    assert key(*there, *back) == key(*back, *there) != key(*there) != key("scroll('up')")


def test_a_fork_has_a_cart_of_its_own():
    env = Shop()
    kit.episode(env, 0, "click(5)", "click(8)\nclick(9)", "click(10)")
    options = [e.options[1] for e in web.Screen("", "\n".join(env.view.lines)).all("select")]
    env.step(f"select(5, {options[0]!r})\nselect(6, {options[1]!r})")
    fork = forkgym.fork(env)
    assert "Cart (1)" in fork.step("click(8)")[0] and "Cart (0)" in env.step("click(2)")[0]


def test_a_missing_browser_is_named(monkeypatch):
    with pytest.raises(UsageError, match="'nowhere' is no program"):
        Shop(driver="chromium", chromium="nowhere")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UsageError, match="apt-get install chromium"):
        Shop(driver="chromium")


def test_a_search_finds_each_kind_by_its_plural():
    for product in PRODUCTS:
        wish = {"kind": product.kind, "quantity": 2, "features": [], "options": {}, "max_price": 1}
        assert catalogue.words(product.kind) <= catalogue.words(orders._worded(wish))
