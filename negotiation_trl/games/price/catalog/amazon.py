"""AmazonHistoryPrice (Xia et al., 2024; Apache-2.0): fetching the pinned files, and reading a record."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ....errors import InputError
from ..money import to_dollars
from .prices import PriceReader
from .product import MOST_DESCRIPTION_CHARS, text_in

REPOSITORY = "TianXiaSJTU/AmazonPriceHistory"
COMMIT = "834ad9066d0627f0332504d5fa6d236706f2402b"
URL = f"https://raw.githubusercontent.com/{REPOSITORY}/{COMMIT}/data/AmazonHistoryPrice"
SHA256 = {
    "automotive.json": "cd822866bda89fd1eed8b3a8b4668801510102829d555d2ba90086c1c1063fba",
    "baby-products.json": "b2b1b79a3659673708e1511a2afad1d6c197afef205df221f300f72321b00b94",
    "beauty.json": "5ca11efe5d0beee7689968b2894f4b164bdd88834b31b57a6c9cced397f7599e",
    "books.json": "a7ebb82a74129323660843c5fc9bcb868ca8216162246e57bf2cc1c8b3554325",
    "electronics.json": "7995bace94537ce27fa4ac4c658d2fee27811071ab43ea682f48a92594b7518e",
    "health-personal-care.json": "2bcd86e1a10a8fa4bc69bb75ddc888556ca39aba152e473ce417b9de59f0a1c3",
    "home-kitchen.json": "8324c1c67b533bd0d2700edce852cc8ab3417c6cc1043e660a20b817bc8c910b",
    "industrial-scientific.json": "d8d7073a67e72444e9bf5067ad9a334fd3e05885287e565981f689433ae13c11",
    "movies-tv.json": "a66b7454b4f69e3b3b1e00362f55d67aba5e5893bbaa5b77b49fbe162e25d00e",
    "music.json": "686c339a4b2c241bec08a8e0f5ab378dd4d9dc1d50966c987d0df9248ab4c18a",
    "other.json": "6868df944d0aec2dd2f06c7ad8304c9f41097eb4dc375d80dd2fc12812cfa1bd",
    "patio-lawn-garden.json": "edaf0cbba240d7d17f34cfe261fae3dd2987409bf77ffe721d5855fd4dae3ba8",
    "pet-supplies.json": "f975907be39e23440ef3ca54960d3453ec36f798a2e232d5016a47a74376d31b",
    "software.json": "ebdeacf7a4d9217df13cd32041124621cef24f11c73da2f4fd5b85801073293b",
    "sports-outdoors.json": "806f73f100356da2ea199cf8d7c7d77afe8caa93a14880bb442a7d7276b85c96",
    "tools-home-improvement.json": "f8f75239091c71d58df4108f8246a21a6a831ebc40e3a4ccc018efcac8589397",
    "toys-games.json": "18c4ddf974468b896c3877a147ad00b1d86f22964ceabd936848a9fd310cb91f",
    "video-games.json": "2f92b9efa2d106b4baaf837c8c41d3a5e4cbcecb28bb96b9ed434e82c430dd66",
}


def download() -> list[Path]:
    """The catalogue's files in the cache. Any that is missing or damaged is fetched again."""
    import pooch

    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "negotiation-trl" / COMMIT
    try:
        return [Path(pooch.retrieve(f"{URL}/{name}", SHA256[name], name, folder)) for name in sorted(SHA256)]
    except (OSError, ValueError) as error:  # the latter for a wrong sum
        raise InputError(
            f"Could not download the Amazon catalogue ({error}). Copy data/AmazonHistoryPrice from "
            f"github.com/{REPOSITORY} and pass that folder instead: --catalog FOLDER, or load_catalog(FOLDER)."
        ) from None


def is_record(columns: Collection[str]) -> bool:
    return "lowest_price" in columns and "highest_price" in columns and "cost" not in columns


def to_row(record: Mapping[str, Any], list_price: str, prices: PriceReader) -> dict[str, Any]:
    """The record in the columns of an ordinary catalogue."""
    candidates = ["list_price", "highest_price"] if list_price == "highest" else ["list_price"]
    texts = (text_in(record, key, MOST_DESCRIPTION_CHARS) for key in ("description", "features"))
    return {
        **record,
        "list_price": to_dollars(max(prices.required(column, record.get(column)) for column in candidates)),
        "cost": to_dollars(prices.required("lowest_price", record["lowest_price"])),
        "description": next((text for text in texts if len(text) >= 5), record.get("title")),
    }
