"""The keys and class names of saved files are independent of Python identifiers."""

import pytest
from round_trip import read_document
from saved_fits import MODEL_FUNCTIONS, SAVED_FIT_DIRECTORY

import fastirl
from fastirl.serialization.registry import get_saved_class, get_saved_name
from fastirl.utils.serializable import Serializable


def read_key_tree(path):
    """Return a file's JSON document with only its keys, tags and class names."""
    return extract_key_tree(read_document(path))


def extract_key_tree(node):
    if isinstance(node, list):
        return [extract_key_tree(child) for child in node if isinstance(child, list | dict)]
    if not isinstance(node, dict):
        return None
    literal_keys = ("$", "name") if "$" in node else ()
    return {
        key: child if key in literal_keys else extract_key_tree(child)
        for key, child in node.items()
    }


@pytest.mark.parametrize(
    "path", sorted(SAVED_FIT_DIRECTORY.glob("2-*.fit")), ids=lambda path: path.name
)
def test_save_reproduces_key_tree_of_version_2_file(path, tmp_path):
    fit = fastirl.load(path, **MODEL_FUNCTIONS.get(path.stem.removeprefix("2-"), {}))
    fit.save(tmp_path / path.name)
    assert read_key_tree(tmp_path / path.name) == read_key_tree(path)


def test_registry_contains_every_public_serializable_class():
    exports = [getattr(fastirl, name) for name in fastirl.__all__]
    classes = [cls for cls in exports if isinstance(cls, type) and issubclass(cls, Serializable)]
    assert fastirl.Trips in classes
    for cls in classes:
        assert get_saved_class(get_saved_name(object.__new__(cls))) is cls


def test_saved_name_ignores_class_name():
    fastirl.Trips.__name__ = "Routes"
    try:
        assert get_saved_name(fastirl.Trips([["a", "b"]])) == "Trips"
    finally:
        fastirl.Trips.__name__ = "Trips"
