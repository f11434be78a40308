"""Detection of labels that are probably two spellings of one value."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels

# (trigger characters, pattern, replacement), applied in order to labels enclosed in newlines. A
# rule runs only if one of its triggers occurs. Signs, comparisons, primes and punctuation between
# digits are significant: -1, A+, <5, s' and 1.5 are unchanged.
_INVISIBLE_CHARACTERS = "".join(map(chr, [*range(9), *range(14, 32), 127])) + (
    "\xad\u200b\u200c\u200d\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\ufeff"
)
_DASHES = "\u2010\u2012\u2013\u2014\u2015\u2212"
_NORMALIZATION_RULES = [
    ("\x1b", r"\x1b\[[\d;]*m", ""),  # terminal color codes
    (_INVISIBLE_CHARACTERS, f"[{_INVISIBLE_CHARACTERS}]", ""),
    (_DASHES, f"[{_DASHES}]", "-"),
    ("\u2018\u2019", "[\u2018\u2019]", "'"),
    ("\u201c\u201d\u201e", "[\u201c-\u201e]", '"'),
    ("\t\r\v\f", r"[\t\r\v\f]", " "),
    (" ", r"  +", " "),
    ("'", r"\n'(.+)'(?=\n)", r"\n\1"),
    (" ,;:\"'`", r"""\n[ ,;:"'`]++(?!\n)""", "\n"),
    (' .,;:!?"', r"""[ .,;:!?"](?<![\n .,;:!?"].)[ .,;:!?"]*+(?=\n)""", ""),
    ("_-", r"[ _-](?<=[^\W\d_].)[ _-]*+(?=[^\W\d_])", " "),
    (".,", r"\n(-?\d++)[.,]0++(?=\n)", r"\n\1"),
]
_NON_ALPHANUMERIC = bytes(c for c in range(128) if not chr(c).isalnum() and chr(c) != "\n")
# Distinct letters of each case, at one character index, that identify generated IDs.
_MIN_ALPHABET_SIZE = 8
_ID_SAMPLE_SIZE = 5000


def check_label_variants(labels: Iterable[object], name: str, declaration: str = "") -> None:
    """Raise an `InputError` if two labels differ only in case, Unicode form or stray punctuation.

    Call this where the label set is inferred from data, not where the user declared it.

    Parameters
    ----------
    labels : Labels or iterable
        Tuples are checked component by component. A `Labels` that may contain a missing-value
        marker, such as an unquoted NA, is rejected.
    name : str
        The subject of the message, such as "actions" or "values of cluster in panel.csv".
    declaration : str, optional
        How to declare both labels, such as "list both in actions=". Only if there is no such way
        does a categorical column declare them: R and pandas infer categories from the data too.

    Examples
    --------
    >>> check_label_variants(["-1", "1", "1.5", "15", "A+", "A-", "<5", ">5"], "states")
    """
    if isinstance(labels, Labels):
        if labels.marker_error is not None:
            raise InputError(labels.marker_error)
        if (labels.is_declared and not declaration) or isinstance(labels.values, range):
            return
        labels = labels.values
    values = list(labels)
    types = set(map(type, values))
    if tuple in types:
        tuples = [value if isinstance(value, tuple) else (value,) for value in values]
        for component in zip_longest(*tuples, fillvalue=0):
            check_label_variants(dict.fromkeys(component), name, declaration)
    elif any(issubclass(cls, str) for cls in types) and (pair := _find_variants(values)):
        first, second = map(ascii if _are_homoglyphs(*pair) else repr, pair)
        remedy = declaration or "pass a data frame in which the column is categorical"
        raise InputError(
            f"The {name} include {first} and {second}, which differ only in case, Unicode form or "
            "punctuation. If they are one label, use one spelling. If they are distinct, "
            f"{remedy}, or rename one."
        )


def normalize_labels(texts: Sequence[str], *, fold_case: bool = True) -> list[str]:
    """Return a key for each text, which is equal for variants of one label.

    Examples
    --------
    >>> normalize_labels(["Keep.", "'turn_left'", "-1.0", "1.5"])
    ['keep', 'turn left', '-1', '1.5']
    """
    # One pass over the concatenation is several times faster than one pass per label.
    joined = "\n".join(["", *[text.replace("\n", " ") for text in texts], ""])
    joined = unicodedata.normalize("NFKC", joined)
    joined = joined.casefold() if fold_case else joined
    for triggers, pattern, replacement in _NORMALIZATION_RULES:
        if any(character in joined for character in triggers):
            joined = re.sub(pattern, replacement, joined)
    return joined.split("\n")[1:-1]


def _find_variants(values: Sequence[object]) -> tuple[str, str] | None:
    """Return the first two distinct texts that have the same normalized key."""
    texts = list(map(str, values))
    if _have_distinct_alphanumerics(texts):
        return None
    keys = normalize_labels(texts, fold_case=not _are_generated_ids(texts))
    if keys == texts or len(set(keys)) == len(keys):
        return None
    text_by_key: dict[str, str] = {}
    for key, text in zip(keys, texts, strict=True):
        if text_by_key.setdefault(key, text) != text:
            return text_by_key[key], text
    return None


def _have_distinct_alphanumerics(texts: Sequence[str]) -> bool:
    """Return True only if no two texts can be variants. It is a fast test for columns of IDs."""
    joined = "\n".join(texts)
    # With these characters, a rule may delete letters or digits too.
    if not joined.isascii() or any(character in joined for character in "\x1b.,"):
        return False
    keys = joined.encode().lower().translate(None, _NON_ALPHANUMERIC).split(b"\n")
    return len(texts) == len(keys) == len(set(keys))


def _are_generated_ids(texts: Sequence[str]) -> bool:
    """Return whether the texts are fixed-length IDs over a case-sensitive alphabet, as base62."""
    # The odd stride avoids aliasing with a counter in base 62 or 64.
    sample = texts[:: len(texts) // _ID_SAMPLE_SIZE | 1]
    ((length, count),) = Counter(map(len, sample)).most_common(1)
    mixed_case_texts = [
        text
        for text in sample
        if len(text) == length and " " not in text and text not in (text.lower(), text.upper())
    ]
    alphabets = list(map(set, zip(*mixed_case_texts, strict=True)))[1:]
    return 2 * count >= len(sample) and any(
        sum(map(str.isupper, alphabet)) >= _MIN_ALPHABET_SIZE <= sum(map(str.islower, alphabet))
        for alphabet in alphabets
    )


def _are_homoglyphs(first: str, second: str) -> bool:
    return unicodedata.normalize("NFKC", first) == unicodedata.normalize("NFKC", second)
