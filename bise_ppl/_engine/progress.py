"""A sign of life for work that turns out to be long."""

from tqdm import tqdm


def progress(label: str, total: int, unit: str, shown: bool) -> tqdm:
    """A bar that appears after two seconds, and is gone when the work ends."""
    return tqdm(desc=label, total=total, unit=unit, delay=2, leave=False, disable=not shown)
