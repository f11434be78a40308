"""`Fit`: a `FitState` with the user-facing methods, each of which delegates to one function."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import pandas as pd
lazy from gymnasium import Env
lazy from gymnasium.vector import VectorEnv
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from fastirl.base.agent import Conditions
from fastirl.base.model import Model
from fastirl.demonstrations import Demonstrations
from fastirl.inference.fit_state import FitState
from fastirl.utils.typing import FilePath, Label
lazy from fastirl.analysis.certificate import Certificate, compute_certificate
lazy from fastirl.analysis.counterfactual import Counterfactual, ThetaChange
lazy from fastirl.analysis.cross_validation import CrossValidation, run_cross_validation
lazy from fastirl.analysis.derived import DerivedFunctions, compute_derived_quantities
lazy from fastirl.analysis.discount import DiscountProfile, compute_discount_profile
lazy from fastirl.analysis.elasticities import compute_elasticities
lazy from fastirl.analysis.latent_types import (
    build_optimum_table,
    build_posterior_table,
    compute_type_shares,
)
lazy from fastirl.analysis.plotting import plot_fit, write_report
lazy from fastirl.analysis.prediction import (
    build_choice_table,
    build_prediction_table,
    predict_table,
)
lazy from fastirl.analysis.propagation import ThetaSampler
lazy from fastirl.analysis.summary import build_summary
lazy from fastirl.api.gymnasium import wrap_environment
lazy from fastirl.inference.hypothesis_tests import (
    RestrictionTest,
    run_likelihood_ratio_test,
    run_score_test,
    run_wald_test,
)
lazy from fastirl.inference.restrictions import RestrictionsLike
lazy from fastirl.report.tables import format_summary_html
lazy from fastirl.serialization.fit_format import write_fit


class Fit(FitState):
    """The result of `fastirl.fit`, for d features. Statistics are computed on first access."""

    def __repr__(self) -> str:
        return f"<Fit of {len(self.names)} coefficients by {self.method}: {self.status}>"

    def _repr_html_(self) -> str:
        return format_summary_html(build_summary(self))

    def summary(self) -> str:
        """Return a description of the fit.

        Returns
        -------
        str
            The model, the estimates with 95% intervals, and notes on identification and errors.
        """
        return str(build_summary(self))

    def wald_test(self, restrictions: RestrictionsLike) -> RestrictionTest:
        """Test linear restrictions on theta with the fit's covariance estimate.

        Parameters
        ----------
        restrictions : str, list of str, dict or (R, r)
            Equations such as `"a = 0, b = 2 * c"`, with backticks around names that are not
            identifiers; a dict from feature to value; or the (k, d) and (k,) arrays of
            `R @ theta = r`.

        Returns
        -------
        RestrictionTest
        """
        return run_wald_test(self.estimate, self.uncertainty, restrictions)

    def likelihood_ratio_test(self, restrictions: RestrictionsLike) -> RestrictionTest:
        """Test linear restrictions on theta by refitting under them.

        Parameters
        ----------
        restrictions : str, list of str, dict or (R, r)
            As for `wald_test`.

        Returns
        -------
        RestrictionTest
            The statistic is twice the decrease in the log-likelihood. The p-value is as robust to
            misspecification and clustering as the fit's standard errors; with `errors="hessian"`
            it is the classical one.

        Notes
        -----
        Unlike `wald_test`, it applies to a coefficient with no finite estimate, and then assumes a
        correct model. Every test rejects a restriction on an unidentified combination.
        """
        return run_likelihood_ratio_test(self.estimate, self.uncertainty, restrictions)

    def score_test(self, restrictions: RestrictionsLike | None = None) -> RestrictionTest:
        """Test linear restrictions on theta by the gradient at the restricted estimate.

        Parameters
        ----------
        restrictions : str, list of str, dict or (R, r), optional
            As for `wald_test`. By default, the values in this fit's `fixed`, which takes no refit.

        Returns
        -------
        RestrictionTest
            As robust as the fit's `errors`, with "robust" in place of the bootstrap.
        """
        options = self.covariance_options.without_bootstrap()
        return run_score_test(
            self.estimate, lambda estimate: FitState(estimate, options).uncertainty, restrictions
        )

    def certificate(
        self, confidence: float = 0.95, *, radius: float | None = None, seed: int = 0
    ) -> Certificate:
        """Return a finite-sample bound on the excess KL of the fit over the best theta.

        Parameters
        ----------
        confidence : float
            The probability with which the bound holds, between 0 and 1.
        radius : float, optional
            The maximum norm of the best theta. By default the fit's `radius`, else 10 |theta|.
        seed : int
            Selects the fifth of the episodes that is set aside. Trying several seeds invalidates
            the guarantee.

        Returns
        -------
        Certificate
            `excess_kl` is the bound, in nats per episode. If an assumption fails, it is infinite,
            `failures` names the assumption, and `asymptotic_estimate` is available instead.

        Notes
        -----
        Episodes that clearly contradict the start or the transitions give no bound, which happens
        by chance with a probability of at most 2e-6. Smaller errors in those go undetected, as do
        features that were selected after seeing the data.

        The keys of `bounds` are "corners", which takes 2^d solves; "closed form", for a small
        confidence box and no discount; "enclosing diamond", which is about d times looser and is
        infinite once it exceeds the next; and "rarest episode", which holds for any data, so that
        the sample is too small if it is the least.
        """
        return compute_certificate(self, confidence, radius, seed)

    def predict(
        self,
        table: str | None = None,
        *,
        model: Model | None = None,
        start: object = None,
        level: float = 0.95,
        intervals: bool = True,
        **options: object,
    ) -> pd.DataFrame:
        """Return the fitted probability of each allowed choice or, on a road network, the flows.

        Parameters
        ----------
        table : str, optional
            Another of the tables of `Counterfactual.table`. A road network has "turn_flows",
            "select_link_flows", "select_link_trips", "skim" and "welfare".
        model : Model, optional
            A model with the same features, such as that of new cases or people. Its formula is
            evaluated on the fitted basis.
        start : optional
            The start distribution or, on a road network, the demand; by default as observed.
        level : float
            The confidence level of the intervals.
        intervals : bool
            Whether to compute `se`, `lower` and `upper`.
        **options
            For a road network: `by`, `links` or `attribute`, as in the methods of its solution.
            For a `Mixture`: `by_type=True` gives each type's rows in place of their mean.

        Returns
        -------
        DataFrame
            One row per choice: its labels, `probability`, `se`, `lower` and `upper`. `se` is
            infinite for a probability that the data do not determine.

        Notes
        -----
        A probability is NaN in a state that can reach a pair with no observed transition. With many
        estimated transitions, their error is propagated along seeded random directions, which gives
        a standard error accurate to about 7%.
        """
        return predict_table(
            self.reward_fit, table, model, start, options, level, intervals=intervals
        )

    def rewards(self, *, level: float = 0.95, intervals: bool = True) -> pd.DataFrame:
        """Return the fitted reward of each allowed choice, including any offset.

        Parameters
        ----------
        level : float
            The confidence level of the intervals.
        intervals : bool
            Whether to compute `se`, `lower` and `upper`.

        Returns
        -------
        DataFrame
            As for `predict`, with the column `reward`.
        """
        return build_prediction_table(
            self.reward_fit, "rewards", "reward", level, intervals=intervals
        )

    @property
    def type_shares(self) -> pd.Series:
        """(K,): each latent type's share of the people, for a `Mixture`."""
        return compute_type_shares(self)

    @property
    def local_optima(self) -> pd.DataFrame:
        """A `Mixture`'s optima, best first: `log_likelihood`, `status`, `starts` and theta."""
        return build_optimum_table(self)

    def predict_types(self, demonstrations: Demonstrations | None = None) -> pd.DataFrame:
        """Return each person's posterior probability of each type of a `Mixture`.

        Parameters
        ----------
        demonstrations : Demonstrations, optional
            The decisions of any people, with the covariates of the shares. By default, the fitted
            ones.

        Returns
        -------
        DataFrame
            One row per person, which is a cluster or else an episode, and one column per type.
        """
        return build_posterior_table(self, demonstrations)

    def choices(
        self, demonstrations: Demonstrations | None = None, *, by: str | Sequence[str] | None = None
    ) -> pd.DataFrame:
        """Return the observed and predicted share of each choice, in the observed states.

        Parameters
        ----------
        demonstrations : Demonstrations, optional
            By default, the fitted ones.
        by : str or list of str, optional
            The columns to group by: "state" (the default), "step", both, or `()` for none.

        Returns
        -------
        DataFrame
            One row per group and choice: their labels, the group's `decisions`, the choice's
            `count`, and its `observed` and `predicted` share.
        """
        return build_choice_table(self.reward_fit, demonstrations, by)

    def derived(
        self,
        function: DerivedFunctions,
        *,
        level: float = 0.95,
        draws: int | None = None,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Return estimates and intervals for a function of the coefficients.

        Parameters
        ----------
        function : callable, str, or dict from name to either
            Takes theta as a Series and returns a number, or a dict, Series or list of numbers. A
            string is an expression in the coefficients' names.
        level : float
            The confidence level of the intervals.
        draws, seed : int, optional
            Use the percentiles of this many draws of theta instead of the delta method. They
            capture the skewness of a ratio or another nonlinear function.

        Returns
        -------
        DataFrame
            One row per value: `estimate`, `se`, `lower`, `upper` and `remark`. If the data do not
            determine a value, the numbers are NaN and `remark` gives the cause.

        Examples
        --------
        >>> import fastirl
        >>> fit = fastirl.fit(*fastirl.datasets.bus())
        >>> fit.derived(lambda theta: theta["RC"] / theta["theta11"])["estimate"].round(3).item()
        4.394
        """
        return compute_derived_quantities(self, function, level, draws, seed)

    def counterfactual(
        self,
        *,
        theta: ThetaChange | None = None,
        model: Model | None = None,
        start: object = None,
        level: float = 0.95,
        draws: int | None = None,
        seed: int = 0,
        **changes: object,
    ) -> Counterfactual:
        """Return behavior and welfare before and after a change, with intervals.

        Parameters
        ----------
        theta : dict, array or callable, optional
            A dict from some coefficients' names to a new value, a function of the old value or an
            expression such as "RC / 2"; all the coefficients; or a function of their Series.
        model : Model, optional
            Replaces the fitted model, and has the same features. Its formula is evaluated on the
            fitted basis. A fitted feature that it lacks needs `theta={name: 0}`.
        start : state, dict from state to probability, or array, optional
            The start distribution, both before and after the change.
        level : float
            The confidence level of the intervals.
        draws, seed : int, optional
            Use the percentiles of this many draws of theta, as in `derived`. Each draw solves
            both models.
        **changes
            Specific to the family. A tabular model takes those below, where a *key* is a state,
            an action, or `(state, action)` with `...` for all. Unlisted entries are unchanged.
        transitions : array, table or dict
            Any form that `Tabular` takes; rows of `state, action, next_state, probability`; or a
            dict from key to the next state, or to a dict from next state to probability.
        features : dict, table or array
            A dict from name to an array, an expression, a function of the old array, or a dict
            from key to value; rows of `state`, optionally `action`, and new values; or all the
            features.
        allowed : dict, table, condition or array
            A dict from key to True or False; rows of `state, action, allowed`; a condition on
            `state` and `action` that choices must also meet; or a mask.
        bonus : dict, expression or array
            Added to the reward, as a subsidy or, if negative, a tax.
        discount : float
            The new discount, from 0 to 1.

        Returns
        -------
        Counterfactual

        Notes
        -----
        A table applies at every step. `on_arrival` features are recomputed under new transitions,
        and other features are not. A model stores nothing for a disallowed action, so to allow one,
        also pass its transitions and features. `start` defaults to the model's, or else to the
        observed first states. The intervals omit the error of a pooled model's estimated
        transitions.

        Examples
        --------
        >>> import fastirl
        >>> fit = fastirl.fit(*fastirl.datasets.bus())
        >>> cheaper = fit.counterfactual(theta={"RC": lambda cost: cost / 2})
        >>> cheaper.long_run_shares[["action", "before", "after"]].round(3)
            action  before  after
        0     keep   0.989  0.976
        1  replace   0.011  0.024
        """
        sampler = ThetaSampler.from_options(draws, seed)
        return Counterfactual(self.reward_fit, theta, model, start, changes, level, sampler)

    def compute_elasticities(
        self,
        attribute: str,
        *,
        changed: Label | Iterable[Label] | None = None,
        table: str | None = None,
        model: Model | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Return the percentage change in each share for a 1% rise in one alternative's attribute.

        Parameters
        ----------
        attribute : str
            A column of a `Logit`, a feature of a tabular model, or a link attribute of a network.
        changed : action or link, or a list of them, optional
            The alternatives whose attribute rises, one at a time. By default all, if there are
            at most 100. A case-level column of a `Logit` rises for "all" of them at once.
        table : str, optional
            The response: by default "shares", or "flows" for a network. Also "policy",
            "occupancy" or "long_run_shares", as in `counterfactual`.
        model : Model, optional
            A model with the same features, as in `predict`.
        level : float
            The confidence level of the intervals.

        Returns
        -------
        DataFrame
            `changed`, the labels of the response, `elasticity`, `se`, `lower` and `upper`. It is
            an own elasticity where the two labels are equal, and NaN where the response is 0.
        """
        return compute_elasticities(self.reward_fit, attribute, changed, table, model, level)

    def profile_discount(
        self, discounts: Iterable[float] | None = None, *, level: float = 0.95
    ) -> DiscountProfile[Self]:
        """Refit at other discounts, and estimate the discount if the data identify it.

        Parameters
        ----------
        discounts : list of float, optional
            The grid. By default from 0 to 0.9999, or to 1 if the value is finite there.
        level : float
            The confidence level of the intervals.

        Returns
        -------
        DiscountProfile

        Notes
        -----
        The errors in `coefficients` take each discount as known, and are robust ones for a
        bootstrap fit. `interval` and `best` come from the joint fit of `estimate_discount=True`,
        within the grid's range. A Min-Max fit has no `estimate`.
        """
        return compute_discount_profile(self.reward_fit, discounts, level)

    def cross_validate(self, folds: int | None = None, *, seed: int = 0) -> CrossValidation:
        """Score each fold of the episodes, or of the declared clusters, under a fit to the rest.

        Parameters
        ----------
        folds : int, optional
            By default 5, or the number of episodes or clusters if that is smaller.
        seed : int
            For the random assignment to folds.

        Returns
        -------
        CrossValidation

        Notes
        -----
        Each refit has this fit's method, penalty and constraints, and estimates any transitions
        again without its fold. The replicates of a frequency-weighted episode are assigned
        individually. The standard error is approximate, since the training sets overlap.
        """
        return run_cross_validation(self, folds, seed)

    def reward_wrapper(
        self, env: Env | VectorEnv, *, conditions: Conditions | None = None
    ) -> Env | VectorEnv:
        """Wrap a Gymnasium environment so that it returns the fitted reward.

        Parameters
        ----------
        env : gymnasium.Env or gymnasium.vector.VectorEnv
            Its observations and actions are the model's states and actions.
        conditions : dict, optional
            As for `Policy`.

        Returns
        -------
        gymnasium.Wrapper or gymnasium.vector.VectorWrapper

        Notes
        -----
        With a horizon, the wrapper truncates episodes there; a vector environment, in any autoreset
        mode, must do so itself. A reset step has reward 0. If a `Discrete` space has as many values
        as a tabular model has labels, but different ones, they are matched in order.

        For a model with a given transition table, apply this before vectorizing, as in
        `gymnasium.make_vec(name, count, wrappers=[fit.reward_wrapper])`, and before wrappers that
        change observations, actions or terminations.
        """
        return wrap_environment(env, self, conditions)

    def save(self, path: FilePath) -> None:
        """Write the model, the demonstrations and the results to one file, for `fastirl.load`.

        The standard errors are computed first, unless they are cached.

        Parameters
        ----------
        path : path
            The file to create or replace.
        """
        write_fit(self, path)

    def plot(self, kind: str = "coefficients", *, ax: Axes | None = None, **options: Any) -> Figure:
        """Plot the fit. Needs the `plot` extra.

        Parameters
        ----------
        kind : str
            "coefficients" (with `level`); "choices", observed against predicted (with
            `demonstrations` and `by`, as for `choices`); "convergence"; a mixture's "types";
            "discount" (with
            `discounts`, or a computed `profile`); or a kind that the family adds. A tabular model
            adds the maps "reward", "value" and "policy" (with `grid`, and `step` under a horizon).
        ax : Axes, optional
            The axes to draw on. By default, those of a new figure.
        **options
            The options that are listed under `kind`.

        Returns
        -------
        matplotlib.figure.Figure

        Notes
        -----
        A road network adds "flows"; a linear-quadratic model "trajectories", "controls" and
        "policy"; a continuous model "trajectories" and "actions"; and a sampled model "totals" and
        "draws". Of many coefficients, those with the largest t statistics are shown.

        `grid` is `(rows, columns)` for states in row-major order, or an (S, 2) array of their rows
        and columns; states that are pairs of integers need none. The reward map shows the mean over
        actions, with `on_arrival` rewards at their destination. The policy map has an arrow for
        each action, whose length is proportional to its probability.
        """
        return plot_fit(self, kind, ax, options)

    def report(self, path: FilePath, *, title: str | None = None, grid: object = None) -> None:
        """Write the summary and the plots as a standalone HTML page. Needs the `plot` extra.

        Parameters
        ----------
        path : path
            The file to create or replace.
        title : str, optional
            The heading of the page.
        grid : optional
            The layout of a tabular model's states in maps, as in `plot`.
        """
        write_report(self, path, title, {} if grid is None else {"grid": grid})
