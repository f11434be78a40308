"""The public tabular model: constructors and capabilities over a frozen `TabularSpec`."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, Unpack, override

lazy from numpy.typing import ArrayLike

from fastirl.base.attribute_scaling import AttributeScaling
from fastirl.base.diagnostics import Identifiability, PlotBuilders, Plotting
from fastirl.base.feature_basis import FormulaFeatures, adopt_basis_of_theta
from fastirl.base.finite_mdp import Tabulation
from fastirl.base.loss import Method, RankAnalysis
from fastirl.base.model import Model
from fastirl.base.parameters import validate_theta
from fastirl.base.prediction import (
    ChoiceCounting,
    ChoiceCounts,
    Modification,
    Outcomes,
    Prediction,
)
from fastirl.base.rewards import NonlinearReward, RewardFunction
from fastirl.data.episodes import Episodes
from fastirl.demonstrations import Demonstrations
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.features import Features
from fastirl.models.tabular.binding import apply_observed_start, build_loss
from fastirl.models.tabular.building.arrays import build_spec
from fastirl.models.tabular.capabilities import SpecModel
from fastirl.models.tabular.definition import export_definition, restore_spec
from fastirl.models.tabular.fitting.loss import TabularLoss
from fastirl.models.tabular.options import (
    EstimationOptions,
    FeaturesLike,
    FeatureSource,
    ImportOptions,
    LabelsLike,
    RuleOptions,
    TraitsLike,
    TransitionRule,
    TransitionsLike,
    TransitionTableOptions,
)
from fastirl.models.tabular.results.scaling import scale_attribute
from fastirl.models.tabular.solution import Solution
from fastirl.models.tabular.spec import FormulaSource, TabularSpec
from fastirl.utils.arrays import Floats
from fastirl.utils.labels import Labels
from fastirl.utils.serializable import Serializable
from fastirl.utils.typing import Label, TableLike, ThetaLike
lazy from fastirl.models.tabular.building.importers import (
    build_from_gymnasium,
    build_from_mdptoolbox,
    build_from_quantecon,
    build_from_seals,
)
lazy from fastirl.models.tabular.building.rebasing import rebase_spec, unify_spec_bases
lazy from fastirl.models.tabular.building.rules import build_from_rule
lazy from fastirl.models.tabular.building.transition_estimation import build_from_demonstrations
lazy from fastirl.models.tabular.discount_feature import append_discount_feature
lazy from fastirl.models.tabular.finite_mdp import TabularMdp
lazy from fastirl.models.tabular.nonlinear_rewards import TabularRewardLoss, apply_reward_function
lazy from fastirl.models.tabular.plots import StatePlotBuilder
lazy from fastirl.models.tabular.results.modification import (
    apply_changes,
)
lazy from fastirl.models.tabular.results.prediction import (
    TabularOutcomes,
    count_choices,
)
lazy from fastirl.models.tabular.tables import build_from_tables
lazy from fastirl.models.tabular.traits.model import TraitTabular


class Tabular(
    SpecModel,
    Serializable,
    Prediction,
    ChoiceCounting,
    Modification,
    AttributeScaling,
    Plotting,
    Identifiability,
    Tabulation,
    NonlinearReward,
    FormulaFeatures,
):
    """A decision problem with S states, A actions and a reward that is linear in d features.

    The reward is `features @ theta + offset`, and behavior is its soft optimum:
    V = temperature * log sum_a reference * exp((reward + discount * P V) / temperature).

    In the `from_*` constructors, `features` may also be a formula, a dict of named expressions, or
    a table. Formulas and expressions read the state columns, the action, the step, and the next
    state, as `next_` before a state column's name. There, `allowed`, `terminal` and `offset` may be
    expressions too, and `terminal`, `start` and `reference` may use the model's labels.

    Parameters
    ----------
    transitions : array, sparse matrix or list
        An (S, A, S) array; a sparse (S*A, S) matrix with row `s*A + a`; an integer (S, A) table
        of successors, -1 where an action is not allowed; or, when they vary with time, a list of
        `horizon - 1` of these (`horizon` of them with `on_arrival`).
    features : array, sparse matrix or dict
        An (S, d), (S, A, d) or (T, S, A, d) array; a sparse (S*A, d) or (S, d) matrix; or a dict
        from name to an (S,), (S, A) or (T, S, A) array.
    horizon : int, optional
        The number of decisions, T. Without one, give `discount < 1` or `terminal`.
    discount : float
        From 0 to 1.
    terminal : state indices or (S,) booleans, optional
        Entering one ends the episode: it has no decision, reward or entropy.
    allowed : (S, A) or (T, S, A) booleans, optional
        The transitions and features of other actions are ignored.
    start : (S,) array, optional
        The distribution of the first state. Without it, fits use the observed first states.
    temperature : float
        The scale of the choice noise, in units of reward.
    reference : (A,) or (S, A) array, optional
        The reference measure on actions; by default 1 for each.
    offset : array shaped like one feature, optional
        A known part of the reward.
    on_arrival : feature names or indices
        State features that are evaluated at the next state, terminal ones included, and accrue at
        the step of the transition. All others are evaluated at the state of the decision.
    names, states, actions : sequences of labels, optional
        Names for the features (by default x0, x1, ...), the states and the actions.

    Notes
    -----
    Each allowed action's transitions must sum to 1 within 1e-6, and only that rounding error is
    normalized away. With as many actions as states, no check can detect an array whose first axis
    is the action; `from_mdptoolbox` reads that layout. Arrays are copied, and dense features that
    are nearly all zeros become sparse.

    A pair that is -1 in every time-varying successor table is disallowed at the last step too. With
    a time-varying `allowed`, a state may have no action at a step at which it is unreachable. A
    feature that is nonzero only at terminal states is rejected unless it is in `on_arrival`.

    Examples
    --------
    >>> model = Tabular([[0, 0]], {"first": [[1, 0]]}, discount=0.9)
    >>> model.solve([1.0]).policy.round(3)
    array([[0.731, 0.269]])
    """

    spec: TabularSpec
    names: tuple[str, ...]
    """The names of the d features."""

    def __init__(
        self,
        transitions: TransitionsLike | TabularSpec,
        features: FeaturesLike,
        *,
        horizon: int | None = None,
        discount: float = 1.0,
        terminal: ArrayLike | None = None,
        allowed: ArrayLike | None = None,
        start: ArrayLike | None = None,
        temperature: float = 1.0,
        reference: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        on_arrival: str | int | Iterable[str | int] | None = (),
        names: Sequence[str] | None = None,
        states: Iterable[Label] | None = None,
        actions: Iterable[Label] | None = None,
    ) -> None:
        if isinstance(transitions, TabularSpec):  # through `from_spec`
            self.spec, self.names = transitions, transitions.names
            return
        self.spec = build_spec(
            transitions,
            features,
            horizon=horizon,
            discount=discount,
            terminal=terminal,
            allowed=allowed,
            start=start,
            temperature=temperature,
            reference=reference,
            offset=offset,
            on_arrival=on_arrival,
            names=names,
            states=states,
            actions=actions,
        )
        self.names = self.spec.names

    @classmethod
    def from_spec(cls, spec: TabularSpec) -> Self:
        """Return the model of a validated spec."""
        return cls(spec, {})

    @classmethod
    def from_tables(
        cls,
        transitions: TableLike,
        features: FeatureSource,
        *,
        traits: TraitsLike | None = None,
        **options: Unpack[TransitionTableOptions],
    ) -> Self | TraitTabular:
        """Build a model from long tables, matched by label.

        Parameters
        ----------
        transitions : path or data frame
            Columns `state, action, next_state, probability`, and optionally `step`. A pair with
            no row is not allowed. Rows with the same next state are summed.
        features : path, data frame, formula or dict of expressions
            A table has `state`, optionally `action` and `step`, then one column for each feature.
            A row with an empty action applies to all actions of its state.
        traits : list of str, dict, data frame or Demonstrations, optional
            Covariates of the episodes that the features may use, by name or with their values.
        **options
            Any of the following.

        Other Parameters
        ----------------
        horizon, discount, temperature
            As for `Tabular`.
        terminal : label, labels or condition, optional
            The states that end an episode.
        allowed : condition, mask or "features", optional
            Excludes further pairs; "features" excludes each action that has no row in `features`.
        start : label, or dict from label to probability, optional
            The distribution of the first state.
        reference : column of `features`, or dict from action to weight, optional
            The reference measure on actions.
        offset : column of `features`, optional
            A known part of the reward.
        on_arrival : columns of `features`
            The features that are evaluated at the next state.
        use : columns of `features`, optional
            The features to fit; by default all but `offset` and `reference`.
        state, action, next_state, probability, step : str
            Other names for these columns; a table that lacks one may keep the default name.
            `state` and `next_state` may be lists; the latter's default is `next_` before each name.
            `step=False` reads no column as the step.
        origin : int or date, optional
            The step of the first decision; required unless that is 0.
        encoding, decimal : str, optional
            The encoding of text files, and their decimal mark where the numbers are ambiguous.

        Returns
        -------
        Tabular
            Its states and actions are in sorted order.

        Notes
        -----
        A `step` column needs a horizon, and rows for every nonterminal state at every step. The
        transitions may omit the last step, unless the allowed actions vary by step or `on_arrival`
        is used. A terminal state needs a feature row only for `on_arrival`. Two spellings of an
        action are rejected unless some state has both.

        A feature table with a `next_state` column has a row for each possible transition, and each
        feature is the expectation over them. A row with an empty next state applies to all unlisted
        next states. Such a table has no `step` column.
        """
        if traits is not None:
            return TraitTabular.from_tables(transitions, features, traits, options)
        return cls.from_spec(build_from_tables(transitions, features, options))

    @staticmethod
    def from_demonstrations(
        demonstrations: Demonstrations | TableLike,
        features: FeatureSource,
        *,
        traits: TraitsLike | None = None,
        **options: Unpack[EstimationOptions],
    ) -> Tabular | TraitTabular:
        """Estimate the transitions from demonstrations. A fit's standard errors include that error.

        Parameters
        ----------
        demonstrations : Demonstrations, path or data frame
            A table is read with the options of `Demonstrations.from_table`.
        features : arrays, table, formula or dict of expressions
            The d features.
        traits : list of str, dict, data frame or Demonstrations, optional
            Covariates of the episodes that the features may use, by name or with their values.
        **options
            Those of `Tabular`, `use` as in `from_tables`, and any of the following.

        Other Parameters
        ----------------
        structure : dict from action to "increment", "reset" or "free", optional
            An "increment" adds a random integer to the state, or to its first column, and is
            clipped to the range of states. A "reset" leads to a random state, independently of the
            current one. A "free" action, the default, has its own frequencies in each state.
            A state column as a key, with "exogenous", has one Markov matrix for all actions, and
            changes independently of the other columns. Structures then apply to those others.
        shared : bool
            All increments have one distribution, and a reset adds an increment to the least state.
        increment : str, optional
            The table's column of increments, each for the transition into its row. It implies
            `shared`.
        by : str or list of str, optional
            State columns whose values each have their own increment distribution; [] pools all.
            By default, those for which a homogeneity test rejects a common distribution.
        allowed : condition, mask or "features", optional
            "features" allows only the actions that have a row in the table of features.
        by_step : bool
            Estimate each step's transitions separately.
        unseen : "refuse" or "stay"
            For a reachable pair with no observed transition: raise, or assume a self-transition.
            Standard errors then allow for other transitions, and may be infinite.
        states, actions : sequences of labels, optional
            By default the union of those of the features and the demonstrations.
        state, action, step : str
            Column names, which formulas use too. `state` may be a list.

        Returns
        -------
        Tabular
            It keeps the episodes as `demonstrations`.

        Notes
        -----
        Without `states`, increments are clipped at the largest observed state. The `increment` of
        an episode's first row counts too, if no action is "free". Each exogenous column has its own
        matrix, and the other structures may depend on its current value. The states are all
        combinations of its values with those of the other columns.

        An unreachable pair gets a placeholder transition, so the policy in unreachable states is
        meaningless, and a later fit, score or `start` that reaches one is rejected. With
        `horizon=1` or `discount=0`, transitions are required only to simulate, to raise the
        discount, or if a feature reads the next state; without them, `long_run_shares` is NaN.

        A state is terminal if every episode that enters it is flagged as terminated. With terminal
        states, an episode that stops before the horizon needs its final state, unless the structure
        of its last action cannot terminate it. Action indices that never include 0 may be 1-based,
        and need `actions`. The model recognizes its own episodes in any order, and after
        `hold_out`. In the bootstrap, a pair that a resample lacks keeps its full-sample estimate.

        Examples
        --------
        >>> import fastirl
        >>> episodes = fastirl.Demonstrations([[0, 1, 1, 0, 0, 0]], [[0, 0, 1, 1, 0]])
        >>> fastirl.Tabular.from_demonstrations(episodes, "action", discount=0.9).estimated
        True
        """
        if traits is not None:
            return TraitTabular.from_demonstrations(demonstrations, features, traits, options)
        return Tabular.from_spec(build_from_demonstrations(demonstrations, features, options))

    @staticmethod
    def from_rule(
        rule: TransitionRule,
        features: FeatureSource,
        *,
        actions: LabelsLike,
        traits: TraitsLike | None = None,
        **options: Unpack[RuleOptions],
    ) -> Tabular | TraitTabular:
        """Enumerate the states that a rule for the next state reaches within the horizon.

        Parameters
        ----------
        rule : expression, dict or list
            The next state; or a dict from state column to its next value, where omitted columns
            are unchanged; or a list of `(probability, rule)`. An expression is text, or a function
            whose parameters name the columns that it receives as arrays.
        features : formula, dict of expressions or table
            The d features.
        actions : sequence of labels, or int
            The actions, or their number.
        traits : list of str, dict, data frame or Demonstrations, optional
            Covariates of the episodes that the features may use, by name or with their values.
        **options
            Those of `Tabular`, `use` as in `from_tables`, and any of the following.

        Other Parameters
        ----------------
        states : Demonstrations, sequence of labels or int, optional
            The initial states, or their number. Required unless `start` is given.
        state, action, step : str
            The names that expressions use. `state` may be a list; its labels are then tuples.
        origin : int, optional
            The step's value at the first decision; by default that of the demonstrations, or 0.

        Returns
        -------
        Tabular
            Its states are in sorted order.

        Notes
        -----
        Floats that agree to 10 decimals are one state, so `0.1 + 0.2` is `0.3`. States and actions
        in the data match the model's in the same way. If the features use categories, `scale` or
        splines of a trait, `traits` must have values.

        Examples
        --------
        >>> import fastirl
        >>> fastirl.Tabular.from_rule(
        ...     "min(state + action, 2)", "state + action", actions=2, start=0, discount=0.9
        ... ).states
        Labels([0, 1, 2])
        """
        if traits is not None:
            return TraitTabular.from_rule(rule, features, actions, traits, options)
        return Tabular.from_spec(build_from_rule(rule, features, actions, options))

    @staticmethod
    def from_gymnasium(
        env: object, features: FeatureSource | None = None, **options: Unpack[ImportOptions]
    ) -> Tabular:
        """Read the transition table, start and terminal states of a toy-text environment.

        Parameters
        ----------
        env : gymnasium.Env
            Its time limit only truncates episodes, so it does not set `horizon`.
        features : arrays, table, formula or dict of expressions, optional
            Expressions may use the environment's `reward`, which is the default feature.
        **options
            Those of `Tabular`; `use`, `state`, `action` and `step` as in `from_tables`.

        Returns
        -------
        Tabular

        Notes
        -----
        The keys of `env.unwrapped.P` are the labels; `state=[...]` names a tuple's components.
        Outcomes with the same next state are merged, and their rewards are weighted by probability.
        A state is terminal if transitions into it are flagged `terminated`, and is rejected if only
        some are. Taxi's `action_mask` is not used, since masked actions can still be taken, and its
        `fickle_passenger` is rejected.

        `TimeLimit`, `Autoreset` and wrappers that only check, record or render are accepted.
        `TransformReward` and `ClipReward` are applied to `reward`, so their function must depend
        only on the reward. Any other wrapper or subclass that overrides `step` or `reset` is
        rejected: pass `env.unwrapped`, or model its effect with `from_rule`.
        """
        return Tabular.from_spec(build_from_gymnasium(env, features, options))

    @staticmethod
    def from_seals(
        env: object, features: FeatureSource | None = None, **options: Unpack[ImportOptions]
    ) -> Tabular:
        """Read a seals tabular model, with its horizon, start and `reward`.

        Parameters
        ----------
        env : seals environment
            It has an (S, A, S) `transition_matrix`.
        features, **options
            As for `from_gymnasium`.

        Returns
        -------
        Tabular

        Notes
        -----
        Terminal states come from `env.terminal(state, step)`, and the first step at which every
        state is terminal is the horizon. Any other dependence on the step is rejected; without a
        `horizon` attribute, the first 1,000 steps are checked. A subclass that overrides
        `transition` or `reward` is rejected, and one that overrides `initial_state` needs `start`.
        Rewards may be (S,), for the current state, (S, A) or (S, A, S).
        """
        return Tabular.from_spec(build_from_seals(env, features, options))

    @staticmethod
    def from_quantecon(
        problem: object, features: FeatureSource | None = None, **options: Unpack[ImportOptions]
    ) -> Tabular:
        """Read a QuantEcon problem, with its discount, allowed actions and `reward`.

        Parameters
        ----------
        problem : quantecon.markov.DiscreteDP
            In the product form or the state-action pair form.
        features, **options
            As for `from_gymnasium`.

        Returns
        -------
        Tabular

        Notes
        -----
        A reward of -inf, or an unlisted pair, disallows an action. `state_values` and
        `action_values` are the labels, with rows as tuples; pass `states=None, actions=None` for
        indices.
        """
        return Tabular.from_spec(build_from_quantecon(problem, features, options))

    @staticmethod
    def from_mdptoolbox(
        transitions: TransitionsLike,
        features: FeatureSource | None = None,
        *,
        rewards: TransitionsLike | None = None,
        **options: Unpack[ImportOptions],
    ) -> Tabular:
        """Read transitions whose first axis is the action.

        Parameters
        ----------
        transitions : (A, S, S) array, or list of (S, S) matrices
            The matrices may be sparse.
        features, **options
            As for `from_gymnasium`.
        rewards : (S,), (S, A) or (A, S, S) array, optional
            The values of `reward` in expressions.

        Returns
        -------
        Tabular
        """
        return Tabular.from_spec(build_from_mdptoolbox(transitions, features, rewards, options))

    @property
    def dynamics(self) -> Dynamics:
        return self.spec.dynamics

    @property
    def features(self) -> Features:
        return self.spec.features

    @property
    def feature_offsets(self) -> Floats:
        return self.spec.feature_offsets

    @property
    def arrival_features(self) -> Mapping[int, Floats | None]:
        return self.spec.arrival_features

    @property
    def formula(self) -> FormulaSource | None:
        return self.spec.formula

    @override
    def solve(self, theta: ThetaLike) -> Solution:
        """Return the soft-optimal behavior.

        Parameters
        ----------
        theta : (d,) array, dict or Series
            The coefficients, in order or by name. With the names of a fit's `theta`, this model's
            formula is evaluated on the fitted basis.

        Returns
        -------
        Solution
            The values, policy and occupancy.
        """
        spec = adopt_basis_of_theta(self, theta).spec
        return Solution(spec, validate_theta(theta, spec.names))

    @override
    def changed(self, **changes: object) -> Self:
        """Return a modified copy of this model.

        Parameters
        ----------
        **changes
            `transitions`, `features`, `allowed`, `bonus`, `discount` or `start`, in the forms that
            `Fit.counterfactual` takes.

        Returns
        -------
        Tabular
            Its transitions are treated as known, even if this model's were estimated.
        """
        return self._with_spec(apply_changes(self.spec, changes))

    @override
    def adopt_basis(self, names: Iterable[object]) -> Self:
        """Return this model with its formula evaluated on a fitted basis.

        Parameters
        ----------
        names : iterable of str
            The index of a fit's `theta`, which carries the means, knots and category levels.

        Returns
        -------
        Tabular
            This model itself, if it is on that basis already.

        Notes
        -----
        An absent level's feature is 0, and a new level needs treatment contrasts, the default.
        Values beyond the fitted bounds of `bs` are rejected: fit with a `lower_bound` and an
        `upper_bound` that cover both models. So is a factor that reads other rows, such as
        `x.rank()`: compute it beforehand. A model that was loaded, or whose features were changed,
        has no formula to evaluate on another basis: build it again.
        """
        return self._with_spec(rebase_spec(self.spec, names))

    def __repr__(self) -> str:
        return f"Tabular({len(self.names)} features, {self.format_description()})"

    @override
    def build_loss(self, episodes: Episodes, method: Method) -> TabularLoss:
        return build_loss(self.spec, episodes, method)

    @override
    def with_observed_start(self, episodes: Episodes) -> Self:
        return self._with_spec(apply_observed_start(self.spec, episodes))

    @override
    def with_discount_feature(self, theta: Floats) -> Self:
        return self._with_spec(append_discount_feature(self.spec, theta))

    @override
    def unify_bases(self, models: Sequence[Model]) -> list[Model]:
        tabular = {index: model for index, model in enumerate(models) if isinstance(model, Tabular)}
        specs = unify_spec_bases(
            {index: model.spec for index, model in tabular.items()},
            [model.names for model in models],
        )
        return [
            tabular[index]._with_spec(specs[index]) if index in specs else model
            for index, model in enumerate(models)
        ]

    @property
    @override
    def alternatives(self) -> Labels:
        return self.actions

    @override
    def scale_attribute(self, attribute: str, index: int, factor: float) -> Self:
        return self._with_spec(scale_attribute(self.spec, attribute, index, factor))

    @override
    def compute_outcomes(self, theta: Floats) -> Outcomes:
        return TabularOutcomes(self.spec, self.solve(theta))

    @override
    def count_choices(self, episodes: Episodes, theta: Floats) -> ChoiceCounts:
        return count_choices(self.spec, episodes, theta)

    @override
    def definition(self) -> dict[str, Any]:
        return export_definition(self.spec)

    @classmethod
    @override
    def from_definition(cls, definition: dict[str, Any]) -> Self:
        return cls.from_spec(restore_spec(definition))

    @override
    def get_plot_builders(self, episodes: Episodes, theta: Floats) -> PlotBuilders:
        builder = StatePlotBuilder(self.spec, theta)
        return {
            "reward": builder.build_reward_plot,
            "value": builder.build_value_plot,
            "policy": builder.build_policy_plot,
        }

    @override
    def process(self) -> TabularMdp:
        return TabularMdp(self.spec, self._with_spec)

    @override
    def analyze_rank(self) -> RankAnalysis:
        return self.process().analyze_rank()

    @override
    def build_reward_loss(self, episodes: Episodes, method: Method) -> TabularRewardLoss:
        return TabularRewardLoss(self.spec, episodes, method)

    @override
    def with_reward(self, reward: RewardFunction) -> Self:
        return self._with_spec(apply_reward_function(self.spec, reward))

    @override
    def without_lookahead(self) -> Self:
        return self.with_discount(0.0)

    @override
    def _with_spec(self, spec: TabularSpec) -> Self:
        """Return the model of `spec`. Copying preserves a subclass and its attributes."""
        if spec is self.spec:
            return self
        model = copy.copy(self)
        model.spec, model.names = spec, spec.names
        return model
