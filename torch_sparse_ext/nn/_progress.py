"""A line on stderr for work that takes long."""

import sys
import time
from collections.abc import Iterator, Mapping

_MANY_WEIGHTS = 50_000_000
_LONG_SECONDS = 2


def with_progress(label: str, sizes: Mapping[str, int], shows: bool | None) -> Iterator[str]:
    """The layers' names. If `shows` is None, the line appears for a large or slow model."""
    start, total, done, is_shown = time.monotonic(), sum(sizes.values()), 0, False
    try:
        for count, (name, size) in enumerate(sizes.items(), 1):
            yield name
            done += size
            is_long = total >= _MANY_WEIGHTS or time.monotonic() - start > _LONG_SECONDS
            # In a log, every line stays.
            is_news = done * 10 // max(total, 1) > (done - size) * 10 // max(total, 1)
            if (is_long if shows is None else shows) and (is_news or sys.stderr.isatty()):
                line = f"{label}: {count} of {len(sizes)} layers, {done / max(total, 1):.0%}"
                print(f"\r{line}", end="", file=sys.stderr, flush=True)
                is_shown = True
    finally:
        if is_shown:
            print(file=sys.stderr)
