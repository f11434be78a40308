"""`check_label_variants` rejects spelling variants of a label and accepts distinct labels."""

import itertools
import string

import numpy as np
import pytest

from fastirl import InputError
from fastirl.utils.label_variants import check_label_variants, normalize_labels
from fastirl.utils.labels import Labels

BASE62 = string.digits + string.ascii_letters


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("keep", "Keep"),
        ("keep", "keep."),
        ("keep", "'keep'"),
        ("keep", '"keep"'),
        ("keep", "keep\u200b"),
        ("keep", "\uff4beep"),
        ("keep", "\x1b[32mkeep\x1b[0m"),
        ("caf\xe9", "cafe\u0301"),
        ("turn left", "turn_left"),
        ("bus 1", "bus\xa01"),
        ("-1", "\u22121"),
        ("1", "1.0"),
    ],
)
def test_check_label_variants_names_both_spellings(first, second):
    for labels in (["other", first, second], [(first, 0), (second, 1)]):
        with pytest.raises(InputError, match="The states include") as error:
            check_label_variants(labels, "states")
        assert any(
            f"{formatter(first)} and {formatter(second)}" in str(error.value)
            for formatter in (repr, ascii)
        )
    check_label_variants(Labels([first, second], is_declared=True), "states")


@pytest.mark.parametrize(
    "labels",
    [
        ["-1", "1", "+1"],
        ["1.5", "15", "1-5", ".5", "5", "1.50"],
        ["A+", "A-", "A", "A*"],
        ["<5", ">5", "<=5", "5%", "5"],
        ["(0, 5]", "[0, 5)"],
        ["s", "s'"],
        ["X..", ".X.", "..X", "...", ".", "?"],
        ["7", "007", 7],
        [],
    ],
)
def test_check_label_variants_accepts_distinct_labels(labels):
    check_label_variants(labels, "states")


def test_check_label_variants_accepts_case_sensitive_ids():
    sequential_ids = ["0015G" + "".join(pair) for pair in itertools.product(BASE62, repeat=2)]
    random_ids = ["".join(row) for row in np.random.default_rng(0).choice(list(BASE62), (5000, 4))]
    for ids in (sequential_ids, sequential_ids[:1000], random_ids):
        assert len({text.lower() for text in ids}) < len(set(ids))
        check_label_variants(ids, "episodes")


def test_check_label_variants_rejects_case_variant_among_many_prefixed_ids():
    with pytest.raises(InputError, match="'Bus1007' and 'bus1007'"):
        check_label_variants([*(f"Bus{index}" for index in range(1000, 3000)), "bus1007"], "buses")


def test_check_label_variants_fast_path_has_no_false_negatives():
    alphabet = "aA10 _-'\";:!\t\n\x01"
    texts = [
        "".join(characters)
        for length in (1, 2, 3)
        for characters in itertools.product(alphabet, repeat=length)
    ]
    first_by_key = {}
    for key, text in zip(normalize_labels(texts), texts, strict=True):
        if first_by_key.setdefault(key, text) != text:
            with pytest.raises(InputError, match="differ only"):
                check_label_variants([first_by_key[key], text], "states")
