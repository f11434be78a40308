"""Formatting of counts, lists and untrusted text for messages."""

import re

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def format_count(count: float, noun: str) -> str:
    """Return a count with its noun.

    Examples
    --------
    >>> format_count(1, "state"), format_count(2500.0, "episode")
    ('1 state', '2,500 episodes')
    """
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"


def truncate_list(items: list[str], max_length: int) -> list[str]:
    """Return the first `max_length` items, followed by a count of any others."""
    return (
        items
        if len(items) <= max_length
        else [*items[:max_length], f"... ({len(items) - max_length:,} more)"]
    )


def replace_control_characters(text: str) -> str:
    """Replace line breaks and control characters, which a terminal would execute, with spaces."""
    return _CONTROL_CHARACTERS.sub(" ", text)


def sanitize_line(text: str) -> str:
    """Return `text` on one line, without control characters or repeated spaces."""
    return " ".join(replace_control_characters(text).split())
