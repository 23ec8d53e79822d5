from pathlib import Path

from pathal.cli.listing import format_listing

ROOT = Path(__file__).parents[2]


def test_listing_contains_only_documented_names():
    docs = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    names = [line.split()[0] for line in format_listing().splitlines() if line.startswith("  ")]
    assert len(names) > 40 and [name for name in names if f"`{name}`" not in docs] == []
