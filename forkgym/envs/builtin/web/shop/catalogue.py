"""The shop's products. Each is generated from its id, so a catalogue depends only on its size."""

import functools
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass

COLOURS = ("black", "blue", "green", "grey", "orange", "red", "white", "yellow")
# For each department: its kinds of product, their features, and the option that is not a colour.
DEPARTMENTS = {
    "Clothing": (
        ("jacket", "shirt", "sweater", "cardigan"),
        ("breathable", "washable", "organic", "reversible", "wrinkle-free", "lined"),
        ("Size", ("XS", "S", "M", "L", "XL")),
    ),
    "Kitchen": (
        ("kettle", "saucepan", "pitcher", "teapot"),
        ("dishwasher-safe", "insulated", "enamelled", "stackable", "drip-free", "graduated"),
        ("Capacity", ("0.5 l", "1 l", "1.5 l", "2 l", "3 l")),
    ),
    "Outdoors": (
        ("tent", "hammock", "tarp", "windbreak"),
        ("waterproof", "ultralight", "ripstop", "reflective", "quick-drying", "packable"),
        ("Width", ("120 cm", "160 cm", "200 cm", "240 cm", "300 cm")),
    ),
    "Electronics": (
        ("tablet", "camera", "recorder", "e-reader"),
        ("wireless", "shockproof", "fast-charging", "refurbished", "backlit", "solar"),
        ("Storage", ("16 GB", "32 GB", "64 GB", "128 GB", "256 GB")),
    ),
    "Office": (
        ("notebook", "planner", "sketchbook", "binder"),
        ("recycled", "acid-free", "refillable", "indexed", "hardcover", "perforated"),
        ("Format", ("A3", "A4", "A5", "A6", "B5")),
    ),
    "Textiles": (
        ("rug", "blanket", "curtain", "quilt"),
        ("handwoven", "hypoallergenic", "fireproof", "fringed", "stain-proof", "padded"),
        ("Length", ("1 m", "1.5 m", "2 m", "2.5 m", "3 m")),
    ),
}
_BRANDS = "Alder Brisk Corvo Dunlin Elm Fenn Gale Heron Isle Juno Kestrel Lumen".split()


@dataclass(frozen=True)
class Product:
    id: int
    title: str
    department: str
    kind: str
    cents: int
    rating: float
    features: tuple[str, ...]
    options: Mapping[str, tuple[str, ...]]
    in_stock: bool

    @functools.cached_property
    def words(self) -> frozenset[str]:
        """The words by which a search finds the product."""
        return words(" ".join((self.title, self.department, *self.features)))

    @property
    def price(self) -> str:
        return dollars(self.cents)


@functools.lru_cache(8)
def products(count: int) -> tuple[Product, ...]:
    """Generate the first `count` products. A product's id is its index."""
    return tuple(_product(id) for id in range(count))


def _product(id: int) -> Product:
    rng = random.Random(f"product {id}")
    department = rng.choice([*DEPARTMENTS])
    kinds, features, (name, values) = DEPARTMENTS[department]
    kind = rng.choice(kinds)

    def some(choices: tuple[str, ...], count: int) -> tuple[str, ...]:
        return tuple(sorted(rng.sample(choices, count), key=choices.index))

    return Product(
        id=id,
        title=f"{rng.choice(_BRANDS)} {kind} {rng.choice('BCKMRTX')}{100 + id}",
        department=department,
        kind=kind,
        cents=rng.randrange(8, 120) * 100 + rng.choice((0, 50, 99)),
        rating=rng.randrange(25, 51) / 10,
        features=some(features, 3),
        options={"Colour": some(COLOURS, rng.randint(3, 4)), name: some(values, 3)},
        in_stock=rng.random() < 0.9,
    )


def words(text: str) -> frozenset[str]:
    """Split text into search words, without a final s, so that a plural finds its singular."""
    return frozenset(word.removesuffix("s") for word in re.findall(r"[^\W_]{2,}", text.lower()))


def dollars(cents: int) -> str:
    return f"${cents // 100}.{cents % 100:02}"
