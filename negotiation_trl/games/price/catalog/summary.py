"""A catalogue's splits as a table for the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ....terminal import format_table, printable
from ..money import format_price
from .product import Product


def describe_catalog(splits: Mapping[str, Sequence[Product]]) -> str:
    rows = [["split", "products", "mutual", "conflict", "list prices", "budgets", "costs"]]
    for name, products in splits.items():
        mutual = sum(product.mutual_interest for product in products)
        prices = [product.list_price for product in products]
        rows.append(
            [
                name,
                *map(str, [len(products), mutual, len(products) - mutual]),
                f"{format_price(min(prices))} to {format_price(max(prices))}",
                format_price(sum(product.budget for product in products)),
                format_price(sum(product.cost for product in products)),
            ]
        )
    categories = Counter(product.category for products in splits.values() for product in products)
    listing = ", ".join(f"{name} {count}" for name, count in categories.most_common())
    return f"{format_table(rows)}\n\nCategories: {printable(listing)}"
