"""What a customer asks for, and how well an order meets it."""

import itertools
import random
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.envs.builtin.web.shop.catalogue import Product
from forkgym.envs.builtin.web.shop.store import ADDRESS, SHIPPING, Store

Wish = Mapping[str, Any]
_DELIVERY_SHARE = 0.2
_SAME_DEPARTMENT = 0.1
_FIRST_NAMES = "Ada Bo Cleo Dev Eli Fay Gus Hana Ivo Jo".split()
_LAST_NAMES = "Ash Birch Cedar Elder Fir Hazel Larch Maple Oak Rowan".split()
_STREETS = "Mill Bridge Harbour Station Orchard Quarry Meadow Chapel".split()


def request(level: int, pool: Sequence[Product], rng: random.Random) -> dict[str, Any]:
    """A task. Each wish is drawn from one product of the pool, though others may meet it too."""
    first = rng.choice(pool)
    others = [product for product in pool if product.kind != first.kind]
    wishes = [_wish(p, level, rng) for p in [first, rng.choice(others)][: 2 if level == 3 else 1]]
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
    bought = store.bought() if store.is_ordered else []
    wishes = task["wishes"]
    fits = [[_fit(wish, *line) for line in bought] + [0.0] * len(wishes) for wish in wishes]
    # Each wish takes a line of its own, and a line that nobody wished for counts against the rest.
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
    is_near = product.department == wish["department"]
    kind = 1.0 if product.kind == wish["kind"] else _SAME_DEPARTMENT * is_near
    return kind * sum(met) / len(met)


def _plain(text: str) -> list[str]:
    return text.casefold().rstrip(".,").split()
