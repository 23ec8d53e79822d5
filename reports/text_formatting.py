"""Formats counts and lists as English text."""

from collections.abc import Collection, Sequence

_IRREGULAR_PLURALS = {"patch": "patches", "strategy": "strategies", "study": "studies"}


def pluralize_noun(noun: str) -> str:
    """Return the plural form of `noun`."""
    return _IRREGULAR_PLURALS.get(noun, f"{noun}s")


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, as in `1,200 patches`."""
    return f"{count:,} {noun if count == 1 else pluralize_noun(noun)}"


def format_count_range(counts: Collection[int], noun: str) -> str:
    """Format the range of `counts`, as in `3 to 4 seeds`, or the one count if all are equal."""
    low, high = min(counts, default=0), max(counts, default=0)
    return f"{low:,} to {format_count(high, noun)}" if low < high else format_count(high, noun)


def describe_seeds(seed_counts: Collection[int], errorbar: str, has_means: bool) -> str:
    """Describe the range of `seed_counts` and, if `has_means`, the meaning of `errorbar`."""
    seeds = format_count_range(seed_counts, "seed")
    if not has_means:
        return seeds
    if max(seed_counts, default=0) == 1:
        return "one seed"
    text = {"ci": "mean ± 95% margin", "sd": "mean ± SD", "none": "mean"}[errorbar]
    return f"{text} over {seeds}"


def format_list(items: Sequence[str], max_items: int = 3) -> str:
    """Join `items` as `a, b and c`, replacing two or more beyond `max_items` with their count."""
    if len(items) > max_items + 1:
        items = [*items[:max_items], f"{len(items) - max_items} others"]
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"
