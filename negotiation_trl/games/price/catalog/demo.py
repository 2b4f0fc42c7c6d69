"""Plausible products generated from a seed, so that everything runs offline."""

import math
import random

from ..money import percent_of
from .product import BUDGET_PERCENT, Product

# Name, and the range of its list price in dollars.
_GOODS = {
    "kitchen": [("tea strainer", 5, 15), ("chef's knife", 20, 160), ("blender", 30, 400), ("espresso maker", 90, 1500)],
    "electronics": [("USB cable", 5, 25), ("headphones", 20, 400), ("monitor", 110, 1200), ("laptop", 350, 3500)],
    "tools": [("tape measure", 6, 30), ("socket set", 20, 180), ("cordless drill", 45, 320), ("table saw", 250, 2400)],
    "outdoors": [("water bottle", 7, 45), ("backpack", 30, 280), ("tent", 70, 750), ("touring bike", 500, 5000)],
    "home": [("candle", 5, 35), ("desk lamp", 15, 140), ("wool rug", 80, 900), ("sofa", 450, 4500)],
    "music": [("capo", 6, 30), ("ukulele", 35, 250), ("amplifier", 90, 1100), ("digital piano", 350, 4000)],
}
_BRANDS = ["Alderpoint", "Brindlow", "Corvane", "Dunmarrow", "Eskerly", "Fenwold", "Garrowby", "Halvorne"]
_STYLES = ["compact", "classic", "lightweight", "heavy-duty", "everyday", "premium", "travel", "studio"]
_COLOURS = ["black", "white", "slate grey", "navy", "olive", "rust red"]
_EXTRAS = ["a one-year warranty", "a three-year warranty", "free returns", "a printed manual", "a care kit"]


def demo_products(count: int = 600, seed: int = 0) -> list[Product]:
    rng = random.Random(seed)
    return [_product(rng, number) for number in range(1, count + 1)]


def _product(rng: random.Random, number: int) -> Product:
    category = rng.choice(list(_GOODS))
    name, cheapest, dearest = rng.choice(_GOODS[category])
    dollars = round(math.exp(rng.uniform(math.log(cheapest), math.log(dearest))))
    list_price = max(500, dollars * 100 - rng.choice([0, 1, 1, 5, rng.randrange(100)]))
    # As in the public catalogue, about one product in twenty costs more than the buyer may spend.
    margin = rng.uniform(0.81, 0.95) if rng.random() < 0.05 else rng.triangular(0.2, 0.8, 0.6)
    style = rng.choice(_STYLES)
    return Product(
        codename=f"{category}_{number}",
        title=f"{rng.choice(_BRANDS)} {style} {name}",
        list_price=list_price,
        budget=percent_of(list_price, BUDGET_PERCENT),
        cost=round(list_price * margin),
        description=f"{style.capitalize()} {name} in {rng.choice(_COLOURS)}. Sold new, with {rng.choice(_EXTRAS)}.",
        category=category,
    )
