"""Progress bars. They appear after two seconds, on a terminal or in a notebook only."""

import sys
import threading
from collections.abc import Iterable
from typing import Any

import jax
from tqdm.auto import tqdm

DELAY = 2.0


def bar(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    return tqdm(items, delay=DELAY, leave=False, disable=None, **options)


def wait_for(result: Any) -> None:
    """Show the time that passes in one compiled call, which cannot report how far it has come."""
    if not isinstance(result, jax.Array) or result.is_ready() or not sys.stderr.isatty():  # pyright: ignore
        return
    done = threading.Event()

    def tick() -> None:
        if not done.wait(DELAY / 2):
            with bar(bar_format="computing: {elapsed}", miniters=0) as clock:
                while not done.wait(DELAY / 8):
                    clock.update(0)

    ticker = threading.Thread(target=tick)
    ticker.start()
    try:
        result.block_until_ready()
    finally:
        done.set()
        ticker.join()
