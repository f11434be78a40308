"""The API reference and `help` document every public name."""

import inspect
import pkgutil
import re
import subprocess
import sys
from annotationlib import Format

import pytest
import yaml
from locations import ROOT_DIRECTORY

import fastirl

EXCLUSION_PATTERNS = re.findall(r'- "!(.+)"', (ROOT_DIRECTORY / "mkdocs.yml").read_text())
# The first describes internals, and the second benchmark suites.
EXCLUDED_PAGES = {"architecture.md", "benchmarks.md"}


def read_reference_entries():
    """Return a dict from the dotted path of each `:::` entry to its options."""
    pages = ROOT_DIRECTORY.glob("docs/reference/*.md")
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    entries = re.findall(r"^::: (\S+)\n((?: .*\n)*)", text, re.MULTILINE)
    return {path: (yaml.safe_load(body) or {}).get("options", {}) for path, body in entries}


def read_manual_code():
    """Return the Python blocks and the inline code of the user pages."""
    pages = [ROOT_DIRECTORY / "README.md", *ROOT_DIRECTORY.glob("docs/**/*.md")]
    texts = [page.read_text(encoding="utf-8") for page in pages if page.name not in EXCLUDED_PAGES]
    text = "\n".join(text.partition("## Format, version")[0] for text in texts)
    matches = re.findall(r"^```(\w*)\n(.*?)^```$|`([^`]+)`", text, re.MULTILINE | re.DOTALL)
    return [inline or block for language, block, inline in matches if inline or "py" in language]


def list_members(target):
    """Return the public members of a module, or the attributes that fastirl gives a class."""
    if inspect.ismodule(target):
        return set(target.__all__)
    bases = target.__mro__ if inspect.isclass(target) else ()
    return {
        name
        for base in bases
        if base.__module__.startswith("fastirl")
        for name in (*vars(base), *inspect.get_annotations(base, format=Format.STRING))
    }


def has_docstring(name, target):
    """Return whether a function, property or attribute has the docstring that rendering needs."""
    member = inspect.getattr_static(target, name, None)
    if inspect.ismodule(target) or inspect.isroutine(member) or isinstance(member, property):
        return bool(getattr(target, name).__doc__)
    bases = [base for base in target.__mro__ if base.__module__.startswith("fastirl")]
    return any(re.search(rf'\n +{name}\b.*\n +"""', inspect.getsource(base)) for base in bases)


def is_rendered(name, target, options):
    """Return whether an entry shows this member, under its options and the site's filters."""
    if "members" in options:
        return name in options["members"]
    inherited = options.get("inherited_members", True)
    is_included = inherited is True or name in vars(target) or name in (inherited or ())
    return is_included and not any(re.search(pattern, name) for pattern in EXCLUSION_PATTERNS)


def test_reference_documents_every_public_name():
    expected = {*fastirl.__all__, "datasets", "experiments", "neural", "theory"}
    assert {f"fastirl.{name}" for name in expected} <= set(read_reference_entries())


def test_reference_documents_every_name_in_manual():
    pytest.importorskip("torch")
    code = "\n".join(read_manual_code())
    used = set(re.findall(r"\.(\w+)", code) + re.findall(r"(?m)^(\w+)(?:\(|$)", code))
    assert "compute_elasticities" in used
    members, rendered = set(), set()
    for path, options in read_reference_entries().items():
        target = pkgutil.resolve_name(path)
        members |= list_members(target)
        names = {name for name in list_members(target) & used if has_docstring(name, target)}
        rendered |= {name for name in names if is_rendered(name, target, options)}
        rendered.add(path.rpartition(".")[2])
        if inspect.isclass(target) and "members" not in options:
            rendered |= set(inspect.getfullargspec(target.__init__).kwonlyargs)
    assert used & members - rendered == set()


def test_dotted_names_in_manual_exist():
    pytest.importorskip("torch")
    code = "\n".join(read_manual_code())
    roots = "|".join(name for name in fastirl.__all__ if name[0].isupper())
    paths = re.findall(
        rf"(?<![\w.])(?:fastirl\.|(?=(?:{roots}|theory|neural)\.))(\w[\w.]*\w)", code
    )
    assert "Tabular.from_rule" in paths
    for path in set(paths):
        assert pkgutil.resolve_name(f"fastirl.{path}") is not None


def test_help_works_without_optional_dependencies():
    # A lazy import is resolved once per process, so this needs a subprocess.
    script = (
        "import sys, fastirl; "
        "packages = 'dask distributed gymnasium matplotlib pyproj shapely torch'.split(); "
        "sys.modules.update(dict.fromkeys(packages)); help(fastirl)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(name in result.stdout for name in fastirl.__all__)
