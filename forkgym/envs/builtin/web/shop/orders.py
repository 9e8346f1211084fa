"""What a customer asks for, and how well an order meets it."""

import itertools
import random
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.envs.builtin.web.shop.catalogue import Product
from forkgym.envs.builtin.web.shop.store import ADDRESS, SHIPPING, Store

Wish = Mapping[str, Any]
"""One item of a request: its kind, features, options, price limit and quantity."""
_DELIVERY_SHARE = 0.2
_SAME_DEPARTMENT = 0.1
"""The factor on the fit of a product that is of the wrong kind, but from the right department."""
_FIRST_NAMES = "Ada Bo Cleo Dev Eli Fay Gus Hana Ivo Jo".split()
_LAST_NAMES = "Ash Birch Cedar Elder Fir Hazel Larch Maple Oak Rowan".split()
_STREETS = "Mill Bridge Harbour Station Orchard Quarry Meadow Chapel".split()


def request(level: int, pool: Sequence[Product], rng: random.Random) -> dict[str, Any]:
    """Generate a task's request, wishes and delivery details.

    Each wish is drawn from one product of the pool, though other products may meet it too.
    """
    first = rng.choice(pool)
    others = [product for product in pool if product.kind != first.kind]
    second = rng.choice(others)  # drawn at every level: without it the later draws would change
    products = [first, second] if level == 3 else [first]
    wishes = [_wish(product, level, rng) for product in products]
    address = {
        "name": f"{rng.choice(_FIRST_NAMES)} {rng.choice(_LAST_NAMES)}",
        "street": f"{rng.randint(1, 199)} {rng.choice(_STREETS)} Road",
        "postcode": str(rng.randint(10000, 99999)),
    }
    shipping = SHIPPING[0] if level == 1 else rng.choice(SHIPPING)
    where = "to the saved address"
    if level > 1:
        where = "to {name}, {street}, postcode {postcode}".format(**address)
    wanted = " Also buy ".join(map(_worded, wishes))
    return {
        "request": f"Buy {wanted} Send the order {where}, by {shipping.lower()} shipping.",
        "wishes": wishes,
        "delivery": address | {"shipping": shipping},
    }


def _wish(product: Product, level: int, rng: random.Random) -> Wish:
    names = rng.sample([*product.options], 1) if level == 1 else product.options
    return {
        "product": product.title,
        "department": product.department,
        "kind": product.kind,
        "features": rng.sample(product.features, 1 if level == 1 else 2),
        "options": {name: rng.choice(product.options[name]) for name in names},
        # The limit is one of the next three multiples of $5 above the price.
        "max_price": (product.cents // 500 + rng.randint(1, 3)) * 5,
        "quantity": 1 if level == 1 else rng.randint(1, 3),
    }


def _worded(wish: Wish) -> str:
    kind = wish["kind"] + ("s" if wish["quantity"] > 1 else "")
    options = ", ".join(f"{name.lower()} {value}" for name, value in wish["options"].items())
    return (
        f"{wish['quantity']} {', '.join(wish['features'])} {kind} ({options}) for at most "
        f"${wish['max_price']}{'' if wish['quantity'] == 1 else ' each'}."
    )


def grade(task: Mapping[str, Any], store: Store) -> dict[str, float | bool]:
    """Score an order by how well its items and its delivery details meet the task."""
    bought = store.bought() if store.is_ordered else []
    wishes = task["wishes"]
    # `fits` has a row for each wish and a column for each line bought. The columns of zeros let a
    # wish go unmet.
    fits = [[_fit(wish, *line) for line in bought] + [0.0] * len(wishes) for wish in wishes]
    # Each wish is paired with a different line, and a line that nobody wished for lowers the mean.
    pairings = itertools.permutations(range(len(fits[0])), len(wishes))
    best = max(sum(row[n] for row, n in zip(fits, pairing, strict=True)) for pairing in pairings)
    items = best / max(len(wishes), len(bought))
    names = (*ADDRESS, "shipping")
    right = sum(_plain(store.delivery[name]) == _plain(task["delivery"][name]) for name in names)
    return {
        "success": items == 1 and right == len(names),
        "items": (1 - _DELIVERY_SHARE) * items,
        "delivery": _DELIVERY_SHARE * items * right / len(names),
    }


def _fit(wish: Wish, product: Product, options: Mapping[str, str], quantity: int) -> float:
    """WebShop's reward (Yao et al., 2022), with the quantity as one more thing to get right."""
    met = [
        *(feature in product.features for feature in wish["features"]),
        *(options.get(name) == value for name, value in wish["options"].items()),
        product.cents <= 100 * wish["max_price"],
        quantity == wish["quantity"],
    ]
    if product.kind == wish["kind"]:
        kind_match = 1.0
    elif product.department == wish["department"]:
        kind_match = _SAME_DEPARTMENT
    else:
        kind_match = 0.0
    return kind_match * sum(met) / len(met)


def _plain(text: str) -> list[str]:
    return text.casefold().rstrip(".,").split()
