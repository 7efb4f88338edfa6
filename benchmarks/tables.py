"""The manual's measured tables. Each benchmark writes its own, and a page includes it by name."""

from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "tables"


def publish(name, frame):
    """Print a DataFrame of formatted values, and write it to `docs/tables/NAME.md`, without its index."""
    table = frame.to_markdown(index=False, disable_numparse=True)
    print(table)
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.md").write_text(f"{table}\n", encoding="utf-8")
