"""The jobs that apply to a fit of any model family."""

import copy
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot

import fastirl
from benchmarks.job_timing import Job, Jobs
from benchmarks.roofline import estimate_min_seconds
from fastirl.base import AttributeScaling, Discounting

BOOTSTRAP_DRAW_COUNT = 10
DISCOUNTS = 0.5, 0.9
FIT_ATTRIBUTES = (
    "theta, cov, combinations, error_parts, identification, log_likelihood, status, method, model, "
    "demonstrations, names, parameter_count, aic, bic, reward_fit, joint_fit, discount_error"
)
CHOICE_JOBS = "choices", "counterfactual: shares", "counterfactual: occupancy"
_IMAGE_BYTES = 4 * 640 * 480


@dataclass(frozen=True)
class PassCosts:
    """Roofline lower bounds, in seconds, for the passes that make up a job."""

    sweep: float
    """One sweep of the model, with one column."""
    feature_sweep: float
    """One sweep with a column per feature."""
    gram: float
    """The Gram matrix of those columns."""
    data_pass: float
    """One pass over the demonstrations."""
    score_pass: float
    """One pass that accumulates each episode's score."""
    row_count: int
    """The number of rows in a table of predictions."""
    feature_count: int

    @property
    def fit(self) -> float:
        """Five values and gradients, and one Hessian or 15 Hessian-vector products."""
        return self.data_pass + 10 * self.sweep + min(self.hessian, 30 * self.sweep)

    @property
    def hessian(self) -> float:
        return self.feature_sweep + self.gram

    @property
    def factorization(self) -> float:
        return estimate_min_seconds(8 * self.feature_count**2, self.feature_count**3 / 3)

    def estimate_table_seconds(self, column_count: int) -> float:
        return estimate_min_seconds(8 * column_count * self.row_count)


def build_common_jobs(
    fit: fastirl.Fit, costs: PassCosts, directory: Path, change: dict[str, Any], **functions: Any
) -> Jobs:
    """Return the jobs by title. Inference jobs are skipped if one factorization is too slow."""
    model, demonstrations = fit.model, fit.demonstrations
    copy_fit = partial(copy.copy, fit)
    jobs = {
        "fit, Fit": Job(costs.fit, lambda: fastirl.fit(model, demonstrations)),
        "fit: Min-Max": Job(costs.fit, lambda: fastirl.fit(model, demonstrations, method="minmax")),
        "score": Job(costs.data_pass + costs.sweep, lambda: fit.score(demonstrations)),
        "solution": Job(costs.sweep, lambda: getattr(copy_fit().solution, "gradient", None)),
        "predict: no intervals": Job(
            costs.sweep + costs.estimate_table_seconds(4), lambda: fit.predict(intervals=False)
        ),
        "choices": Job(costs.data_pass + costs.sweep, fit.choices),
        "hold_out": Job(costs.data_pass, lambda: fastirl.hold_out(demonstrations)),
        "cross_validate": Job(5 * costs.fit, fit.cross_validate),
        "identify": Job(costs.hessian + costs.factorization, lambda: fastirl.identify(model)),
        "compare": Job(
            5 * costs.sweep, lambda: fastirl.compare(model, copy_fit(), 0.99 * fit.theta)
        ),
    }
    if costs.factorization < 0.1:
        jobs |= _build_inference_jobs(fit, costs, directory, change, functions)
    return jobs


def _build_inference_jobs(
    fit: fastirl.Fit,
    costs: PassCosts,
    directory: Path,
    change: dict[str, Any],
    functions: dict[str, Any],
) -> Jobs:
    """Return jobs that each start from a copy of `fit` with only its covariance cached."""
    fit.save(path := directory / "saved.fit")
    file_size, copy_fit = path.stat().st_size, partial(copy.copy, fit)
    error_seconds = costs.hessian + costs.score_pass + costs.factorization
    jacobian_seconds = costs.sweep + costs.feature_sweep + costs.factorization
    get_attributes, (first, second) = attrgetter(*FIT_ATTRIBUTES.split(", ")), fit.theta.index[:2]
    difference = f"`{first}` - `{second}`"
    restriction = {difference: fit.theta[first] - fit.theta[second] + 0.01}
    # Only a tabular model with a horizon has a certificate bound, with one solve per corner.
    has_bound = isinstance(fit.model, fastirl.Tabular) and fit.model.horizon
    d = costs.feature_count
    corner_count = (2**d if d <= 10 else 2 * d) if has_bound else 0

    fit_with = partial(fastirl.fit, fit.model, fit.demonstrations)

    def make_error_call(kind: str) -> Callable[[], Any]:
        return lambda: (
            fastirl.fit(fit.model, fit.demonstrations, errors=kind, draws=BOOTSTRAP_DRAW_COUNT).se
        )

    def make_counterfactual_call(table: str) -> Callable[[], Any]:
        return lambda: copy_fit().counterfactual(**change).table(table)

    jobs = {}
    if fit.model.get_capability(Discounting):
        jobs["fit: estimate_discount"] = Job(
            3 * costs.fit, lambda: fit_with(estimate_discount=True)
        )
    if scaling := fit.model.get_capability(AttributeScaling):
        jobs["compute_elasticities"] = Job(
            4 * jacobian_seconds,
            lambda: copy_fit().compute_elasticities(first, changed=[scaling.alternatives[0]]),
        )
    return jobs | {
        "se, uncertainty, sampling_uncertainty": Job(
            costs.fit + error_seconds, make_error_call("robust")
        ),
        "se: sandwich": Job(costs.fit + error_seconds, make_error_call("sandwich")),
        "se: hessian": Job(
            costs.fit + costs.hessian + costs.factorization, make_error_call("hessian")
        ),
        "se: bhhh": Job(costs.fit + error_seconds, make_error_call("bhhh")),
        f"se: {BOOTSTRAP_DRAW_COUNT} bootstrap draws": Job(
            (BOOTSTRAP_DRAW_COUNT + 1) * costs.fit, make_error_call("bootstrap")
        ),
        FIT_ATTRIBUTES: Job(costs.factorization, lambda: get_attributes(copy_fit())),
        "conf_int, derived": Job(costs.factorization, lambda: copy_fit().derived(difference)),
        "summary, specification, dispersion, default_profiles": Job(
            error_seconds, lambda: copy_fit().summary()
        ),
        "predict": Job(
            jacobian_seconds + costs.estimate_table_seconds(7), lambda: copy_fit().predict()
        ),
        "rewards": Job(
            costs.factorization + costs.estimate_table_seconds(1), lambda: copy_fit().rewards()
        ),
        "counterfactual: welfare": Job(
            4 * costs.sweep + costs.factorization, make_counterfactual_call("welfare")
        ),
        "counterfactual: shares": Job(4 * jacobian_seconds, make_counterfactual_call("shares")),
        "counterfactual: policy": Job(
            2 * jacobian_seconds + costs.estimate_table_seconds(12),
            make_counterfactual_call("policy"),
        ),
        "counterfactual: occupancy": Job(
            4 * jacobian_seconds + costs.estimate_table_seconds(12),
            make_counterfactual_call("occupancy"),
        ),
        "wald_test": Job(costs.factorization, lambda: copy_fit().wald_test(restriction)),
        "likelihood_ratio_test": Job(
            costs.fit + error_seconds, lambda: copy_fit().likelihood_ratio_test(restriction)
        ),
        "score_test": Job(costs.fit + error_seconds, lambda: copy_fit().score_test(restriction)),
        "fit: fixed": Job(costs.fit, lambda: fit_with(fixed={first: fit.theta[first]})),
        "fit: bounds": Job(
            costs.fit, lambda: fit_with(bounds={first: (fit.theta[first] + 0.01, None)})
        ),
        "episode_log_likelihoods": Job(
            costs.data_pass + costs.sweep, lambda: copy_fit().episode_log_likelihoods
        ),
        "vuong_test": Job(
            costs.fit + 2 * error_seconds,
            lambda: fastirl.vuong_test(
                copy_fit(), fit_with(fixed={first: fit.theta[first] + 0.01})
            ),
        ),
        "profile_discount": Job(
            2 * (costs.fit + error_seconds), lambda: copy_fit().profile_discount(DISCOUNTS)
        ),
        "certificate": Job(
            error_seconds + 2 * corner_count * costs.sweep, lambda: str(copy_fit().certificate())
        ),
        "plan": Job(
            costs.hessian + costs.factorization, lambda: fastirl.plan(copy_fit(), excess_kl=1)
        ),
        "side_by_side": Job(
            costs.factorization,
            lambda: str(fastirl.side_by_side({"a": copy_fit(), "b": copy_fit()})),
        ),
        "plot": Job(
            estimate_min_seconds(_IMAGE_BYTES),
            lambda: _render_png(copy_fit().plot()),
            _draw_baseline_plot,
        ),
        "report": Job(
            error_seconds + estimate_min_seconds(5 * _IMAGE_BYTES),
            lambda: copy_fit().report(directory / "page.html"),
        ),
        "save": Job(
            estimate_min_seconds(2 * file_size),
            lambda: copy_fit().save(path),
            lambda: _write_baseline_archive(directory, file_size),
        ),
        "load": Job(
            estimate_min_seconds(2 * file_size) + costs.sweep,
            lambda: fastirl.load(path, **functions).se,
        ),
    }


def exclude_jobs(jobs: Jobs, *titles: str) -> Jobs:
    """Remove the jobs that a model family does not support."""
    return {title: job for title, job in jobs.items() if title not in titles}


def _render_png(figure: Any) -> None:
    figure.savefig(io.BytesIO(), format="png")
    pyplot.close(figure)


def _draw_baseline_plot() -> None:
    figure = pyplot.figure(layout="constrained")
    figure.add_subplot().errorbar(range(8), range(8), xerr=1, fmt="o")
    _render_png(figure)


def _write_baseline_archive(directory: Path, file_size: int) -> None:
    np.savez(directory / "baseline.npz", np.ones(file_size, np.uint8))
