"""How many replies a second one loaded `Negotiator` gives, to conversations that come one at a time or all at once."""

import argparse
import asyncio
import time

import torch

from negotiation_trl import Negotiator
from negotiation_trl.ui.negotiator import Answer

OFFERS = [0.45, 0.5, 0.55, 0.6]  # of the list price


async def haggle(loaded: Negotiator, number: int) -> list[Answer]:
    price, answers = 60 + 3 * number, list[Answer]()
    seller = loaded.another({"title": "Desk lamp", "list_price": price}, 0.4 * price, seed=number)
    for share in OFFERS:
        answers.append(await seller.areply(offer=round(share * price)))
        if answers[-1].done:
            break
    return answers


async def measure(loaded: Negotiator, count: int, at_once: int) -> list[list[Answer]]:
    started, cpu_started, played = time.perf_counter(), time.process_time(), []
    for first in range(0, count, at_once):
        played += await asyncio.gather(*(haggle(loaded, each) for each in range(first, min(first + at_once, count))))
    replies = sum(map(len, played))
    rate, cpu_rate = replies / (time.perf_counter() - started), replies / (time.process_time() - cpu_started)
    print(f"{at_once} at once: {replies} replies, {rate:.0f} a second, {cpu_rate:.0f} a CPU second")
    return played


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--conversations", type=int, default=100)
    given = parser.parse_args()
    torch.set_num_threads(1)
    loaded = Negotiator(given.model, {"title": "Desk lamp", "list_price": 100}, 40, role="seller", first_mover="buyer")
    await haggle(loaded, 0)  # to warm up
    alone, together = [await measure(loaded, given.conversations, at_once) for at_once in (1, given.conversations)]
    same = sum(one == other for one, other in zip(alone, together, strict=True))
    print(f"{same} of {given.conversations} conversations had the same answers both ways")


if __name__ == "__main__":
    asyncio.run(main())
