"""The options of `fastirl fit` for latent types."""

from collections.abc import Iterable

from fastirl.cli import parsing
from fastirl.cli.loading import ProvidedOptions
from fastirl.cli.options import declare_option, declare_section
lazy from fastirl.api.fitting import fit
lazy from fastirl.api.result import Fit
lazy from fastirl.api.type_counts import TypeCountComparison, compare_type_counts
lazy from fastirl.base.model import Model
lazy from fastirl.demonstrations import Demonstrations
lazy from fastirl.models.mixture.model import Mixture

TYPE_OPTION_NAMES = ("types", "vary", "shares", "starts")


def _parse_type_counts(text: str) -> int | Iterable[object]:
    return int(text) if text.isdecimal() else parsing.parse_labels(text)


type_options = declare_section(
    "Latent types",
    declare_option(
        "--types N",
        "The number of types; or several, as 1..4, to compare them and keep the best by BIC.",
        parser=_parse_type_counts,
    ),
    declare_option(
        "--vary NAME ...", "A coefficient that differs between types; by default all.", parser=list
    ),
    declare_option(
        "--shares FORMULA", "The types' log-odds, over --covariates and the first state's columns."
    ),
    declare_option("--starts N", "The number of starting points of the search.", int),
)


def check_type_options(types: ProvidedOptions, fit_options: ProvidedOptions) -> None:
    """Raise `InputError` for an option that would have no effect."""
    if "types" not in types:
        types.check_only("", "without --types")
    elif not isinstance(types["types"], int):
        fit_options.check_absent("method radius penalty checkpoint", "to several --types")
    if fit_options.get("errors") != "bootstrap":
        names = "draws" if "types" in types else "draws seed"
        fit_options.check_absent(names, "without --errors bootstrap")


def fit_types(
    model: Model, data: Demonstrations, types: ProvidedOptions, fit_options: ProvidedOptions
) -> tuple[Fit, TypeCountComparison | None]:
    """Return the fit with any `--types` and, if there are several, their comparison."""
    if "types" not in types:
        return fit(model, data, **fit_options), None
    if not isinstance(types["types"], int):
        comparison = compare_type_counts(model, data, **types, **fit_options)
        return comparison.best, comparison
    mixture = Mixture(model, **types.select_options("types vary shares"))
    return fit(mixture, data, **types.select_options("starts"), **fit_options), None
