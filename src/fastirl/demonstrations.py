"""The public classes of demonstrations. `fastirl.data` has their arrays and their readers."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, Self, Unpack, override

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

from fastirl.base.model import Model, ModelPool
from fastirl.data.episodes import EpisodeOptions, Episodes
from fastirl.data.partitions import PartitionedEpisodes
from fastirl.data.pooled import PooledEpisodes
from fastirl.data.population import PopulationEpisodes
from fastirl.data.trips import FIRST_LINK_GIVEN_COLUMN, TripEpisodes, TripTableOptions
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError
from fastirl.utils.serializable import Serializable
from fastirl.utils.typing import FilePath, TableLike
lazy from fastirl.base.behavior import require_finite_mdp, resolve_policy
lazy from fastirl.data.definition import (
    get_covariate_definition,
    get_episodes_definition,
    get_weight_definition,
    is_population_definition,
    restore_episodes,
)
lazy from fastirl.data.export import build_episode_table
lazy from fastirl.data.recordings import read_imitation, read_minari
lazy from fastirl.data.tables import ColumnOptions, TableOptions, read_episodes
lazy from fastirl.io.table import OptionalColumnName
lazy from fastirl.utils.memory import check_memory


class Demonstrations(Episodes, Serializable):
    """Episodes of observed decisions.

    An episode that stops before the horizon, outside a terminal state, is censored: its
    decisions count and nothing is assumed about the rest.

    Parameters
    ----------
    states, actions : (n, T) arrays, or lists of episodes of any lengths
        Indices, or the labels of a labeled model. An episode's states may have one more entry
        than its actions: its final state.
    weights : (n,) array, optional
        Frequencies if all are whole numbers: an episode of weight 3 counts as three identical
        ones. Otherwise sampling weights, which are scaled to mean 1: only their ratios matter.
    weight_type : "frequency" or "sampling", optional
        Overrides that rule, as whole-number survey weights require.
    first_step : int or (n,) array, optional
        The time of each episode's first decision; 0 by default.
    clusters : (n,) labels, optional
        Groups of episodes that are not independent, such as one person's.
    names : (n,) labels, optional
        The names of the episodes in messages; by default their indices.
    terminated : (n,) array of bool, optional
        Whether each episode's last decision ended it, so that no reward follows. It is false for
        an episode that a time limit or the end of the record cut short.
    covariates : dict of (n,) arrays, or data frame, optional
        Numbers or labels that describe each episode, by name, for a model's formulas.

    Examples
    --------
    >>> Demonstrations(states=[[0, 1], [0, 0, 1]], actions=[[1], [0, 1]])
    Demonstrations(3 decisions in 2 episodes)
    """

    @classmethod
    def from_table(
        cls,
        table: TableLike,
        *,
        episode: str = "episode",
        step: str = "step",
        state: str | Sequence[str] = "state",
        action: str | Sequence[str] = "action",
        weight: OptionalColumnName = None,
        weight_type: str | None = None,
        cluster: OptionalColumnName = None,
        next_state: OptionalColumnName | Sequence[str] = None,
        terminated: OptionalColumnName = None,
        covariates: str | Sequence[str] = (),
        wide: bool = False,
        origin: object = None,
        gaps: str = "refuse",
        where: str | None = None,
        bins: Mapping[str, ArrayLike] | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> Self:
        """Read a table with one row per decision, in any order.

        An episode's last row may have an empty action: it then gives the final state.

        Parameters
        ----------
        table : path or data frame
            CSV, TSV, Parquet (a file or a directory), Excel or Stata; pandas, Polars or Arrow.
        episode, step, state, action : str
            Column names. Steps are whole numbers or dates. `state` and `action` may be lists of
            columns; their labels are then tuples, which continuous models take as vectors.
        weight : str or False, optional
            The column of episode weights; by default `frequency_weight` or `sampling_weight`, if
            present. A column `weight` is ambiguous, and is rejected unless this names it or is
            False.
        weight_type : "frequency" or "sampling", optional
            By default the type in the column's name, or else as in the constructor.
        cluster, next_state : str or False, optional
            Further columns. By default each is used if a column has exactly that name; False
            ignores it.
        terminated : str or False, optional
            A column that is true in a terminated episode's last row, or in all its rows. By
            default `ModelFree` models, and no others, use a column of that name; False ignores it.
        covariates : list of str, optional
            Columns of numbers or labels that are constant within each episode.
        wide : bool
            The table has one row per episode, and columns such as `state_0` and `action_0` that
            end in the step. Steps at which all of these are empty are not observed.
        origin : int or date, optional
            The step at which the model's time is 0. A model with a horizon needs it, unless the
            smallest step is 0.
        gaps : "refuse" or "split"
            "split" splits an episode where steps or actions are missing. The segments keep their
            times and stay in one cluster.
        where : str, optional
            Use only the rows that meet this condition, such as "group == 4 and month > 0".
        bins : dict, optional
            For some state columns, a width or a list of edges. The bin's number is the label.
        encoding, decimal : str, optional
            A text file's encoding, detected by default, and its decimal mark if the numbers
            are ambiguous.

        Returns
        -------
        Demonstrations

        Notes
        -----
        Dates may be ISO 8601, `31/01/2024`, `1/31/24 3:30 PM`, `31 Jan 2024`, or Stata's
        `31jan2024`, `2024w5`, `2024m1` and `2024q1`. One step is the longest period that divides
        every interval within the episodes, so a skipped month or a weekend is a gap. With a time
        zone, a daylight saving change is not. Integer steps increase by 1, so `202401` is not a
        month. An ordered categorical step, or one with Stata's non-numeric value labels, is read
        from its codes.

        In `where`, dates compare chronologically, ordered categories and value labels by their
        codes, and other text alphabetically. An empty cell is rejected unless another operand of
        `and` or `or` decides the result, and so is a gap that the condition leaves.

        With a width, a bin's label is `floor(value / width)`. With edges, a bin includes its lower
        edge, the last bin includes both, and other values are rejected. The final state of a
        multi-column state is in the columns with the prefix `next_`, or those of `next_state`.

        Examples
        --------
        >>> rows = {"episode": [1, 1], "step": [0, 1], "state": ["a", "b"], "action": ["go", None]}
        >>> Demonstrations.from_table(rows).states.tolist()
        [['a', 'b']]
        """
        return read_episodes(
            cls,
            table,
            episode=episode,
            step=step,
            state=state,
            action=action,
            weight=weight,
            weight_type=weight_type,
            cluster=cluster,
            next_state=next_state,
            terminated=terminated,
            covariates=covariates,
            wide=wide,
            origin=origin,
            gaps=gaps,
            where=where,
            bins=bins,
            encoding=encoding,
            decimal=decimal,
        )[0]

    @staticmethod
    def from_parts(
        files: FilePath | Iterable[FilePath],
        *,
        episode: str = "episode",
        step: str = "step",
        cluster: OptionalColumnName = None,
        origin: int | None = None,
        **options: Unpack[ColumnOptions],
    ) -> Demonstrations:
        """Open a table that is too large for memory, stored in several Parquet files.

        A fit reads one file at a time, once for its counts and once for its standard errors.
        Weights that are not declared to be frequencies take one more pass, which finds their type
        and mean.

        Parameters
        ----------
        files : path, or list of paths
            A directory of Parquet files, or the files. An episode or a cluster may continue in the
            next file. Hive partition directories, such as `cluster=7`, supply columns.
        episode, step, cluster, origin
            As in `from_table`. Steps must be whole numbers.
        **options
            `state`, `action`, `weight`, `weight_type`, `next_state`, `covariates`, `gaps`, `where`,
            `bins` and `decimal`, as in `from_table`.

        Returns
        -------
        Demonstrations
            With totals, but without per-episode arrays.

        Notes
        -----
        A directory is searched recursively, with `part-2` before `part-10`, and names that begin
        with `_` or a dot are skipped. An episode or a cluster must fit in memory, and is rejected
        if it reappears in a later file; that check uses 8 bytes of temporary disk space per label.
        `where` reads every column. A search for other optima, and a summary that tests for an
        omitted constant, read the files again.
        """
        return PartitionedDemonstrations(
            files, episode=episode, step=step, cluster=cluster, origin=origin, **options
        )

    @staticmethod
    def from_trips(table: TableLike, **options: Unpack[TripTableOptions]) -> Trips:
        """Read routes through a `RoadNetwork`: one row for each link, or node, of each trip.

        Parameters
        ----------
        table : path or data frame
            With the columns `trip`, `step`, `link` (or `node`) and, optionally, `destination`,
            `cluster` and weights.
        **options
            As in `fastirl.Trips.read`.

        Returns
        -------
        Trips
        """
        if "gaps" in options:
            raise InputError('Trips take no `gaps`. Pass gaps="outages" to the RoadNetwork.')
        return Trips.read(table, **options)

    @staticmethod
    def from_policy(model: Model, policy: object) -> PopulationDemonstrations:
        """Return the population data of a known expert: a fit is exact, with standard errors of 0.

        Totals, such as the log-likelihood, are those of an average episode. If episodes never end,
        the likelihood also weights decisions by the discount.

        Parameters
        ----------
        model : Tabular
        policy : (d,) theta, fit, solution, or (S, A) or (T, S, A) array of probabilities
            The expert.

        Returns
        -------
        Demonstrations
            One row per possible decision, weighted by its expected count per episode. The
            attribute `expert` holds the probabilities.

        Examples
        --------
        >>> import fastirl
        >>> model = fastirl.Tabular([[0, 0]], {"first": [[1, 0]]}, horizon=1, start=[1])
        >>> fastirl.fit(model, Demonstrations.from_policy(model, [[0.75, 0.25]])).theta.round(4)
        first    1.0986
        Name: theta, dtype: float64
        """
        return _build_population(model, policy)

    @classmethod
    def from_minari(
        cls,
        dataset: object,
        *,
        observations: ArrayLike | None = None,
        terminal_state: ArrayLike | None = None,
        **options: Unpack[EpisodeOptions],
    ) -> Self:
        """Read a Minari dataset, with the final state of each episode.

        An episode that Minari flags as terminated must end in a terminal state of a tabular model.

        Parameters
        ----------
        dataset : MinariDataset, or some of its episodes
        observations : (S, k) array, optional
            As in `from_imitation`.
        terminal_state : state, optional
            Replaces the final observation of each terminated episode, if that is an ordinary
            state, as in Blackjack.
        **options
            As in the constructor.

        Returns
        -------
        Demonstrations

        Notes
        -----
        Observations and actions keep the environment's values, and a tuple observation is a tuple
        state. A discrete action space is the choice set.
        """
        return read_minari(cls, dataset, observations, terminal_state, options)

    @classmethod
    def from_imitation(
        cls,
        trajectories: object,
        *,
        observations: ArrayLike | None = None,
        terminal_state: ArrayLike | None = None,
        **options: Unpack[EpisodeOptions],
    ) -> Self:
        """Read trajectories of the imitation library, with their final states.

        A time limit also sets their `terminal` flag. At the greatest length, it therefore counts
        as a termination only if the `infos` record truncations, or another trajectory of that
        length lacks it. The option `terminated` replaces the flags.

        Parameters
        ----------
        trajectories : Trajectory, or list of them
        observations : (S, k) array, optional
            The observation of each state, if states are observed as rows of a matrix, as in seals.
        terminal_state : state, optional
            Replaces the final observation of each flagged trajectory whose `infos` record no
            truncation.
        **options
            As in the constructor.

        Returns
        -------
        Demonstrations

        Notes
        -----
        If the flags are ambiguous, a flagged trajectory terminated if it is shorter than the
        longest or, in a tabular model, ends in the same state as one that is. With a time limit and
        `terminal_state`, keep the `infos` or clear the flags of truncated trajectories.
        """
        return read_imitation(cls, trajectories, observations, terminal_state, options)

    def to_table(self) -> pd.DataFrame:
        """Return the episodes as a table.

        Returns
        -------
        DataFrame
            One row per state, with clusters as numbers. `from_table`, or `from_trips` for trips,
            reads it.
        """
        return build_episode_table(self)

    @override
    def definition(self) -> dict[str, Any]:
        return get_episodes_definition(self)

    @classmethod
    @override
    def from_definition(cls, definition: Mapping[str, Any]) -> Self:
        # Population data are saved under the name of this class.
        subclass: Any = PopulationDemonstrations if is_population_definition(definition) else cls
        return restore_episodes(subclass, definition)


class Trips(TripEpisodes, Demonstrations):
    """Complete routes, each of which ends at its destination.

    Each link counts as one decision.

    Parameters
    ----------
    routes : list of lists
        Each trip's links in order or, with `by_node`, its nodes.
    destinations : (n,) labels, optional
        By default, where each trip ends.
    by_node : bool
        Whether the routes list nodes. The likelihood sums over parallel links between them.
    first_link_given : bool, optional
        Whether a trip begins on its first link, as a GPS trace does, without having chosen it.
        In a network with no nodes it always does. By default it does not in a new fit, and is as
        in the fit when a fit evaluates these trips.
    weights, weight_type, clusters, first_step, names, covariates
        As for `Demonstrations`.

    Examples
    --------
    >>> Trips([["a", "b"], ["c"]])
    Trips(3 links in 2 trips)
    """

    @override
    def to_table(self) -> pd.DataFrame:
        names = {"episode": "trip", "state": "node" if self.by_node else "link"}
        if reserved := self.covariates.keys() & {"trip", "link", "node", "destination"}:
            raise InputError(
                f"The covariate {min(reserved)!r} has the name of a table column. Rename it."
            )
        table = super().to_table().drop(columns="action").rename(columns=names)
        if self.destinations is not None:
            nodes = np.asarray(self.destinations.to_sequences()).ravel()
            table.insert(3, "destination", np.repeat(nodes, self.state_sequences.lengths))
        if self.first_link_given:
            table[FIRST_LINK_GIVEN_COLUMN] = True
        return table

    @override
    def definition(self) -> dict[str, Any]:
        steps = self.first_step + self.origin
        return {
            "routes": self.state_sequences,
            "clusters": self.labeled_clusters,
            "first_step": steps - min(steps.min(), 0),
            **get_weight_definition(self),
            "destinations": self.destinations,
            "by_node": self.by_node,
            "first_link_given": self.first_link_given,
            "names": self.names,
            **get_covariate_definition(self),
        }


class PooledDemonstrations(PooledEpisodes, Demonstrations):
    """One set of demonstrations for each model of a `Pooled`, which also accepts a list or a dict.

    Clusters with the same label are one cluster, whichever sets they are in.

    Parameters
    ----------
    sets : list, or dict from model name to Demonstrations

    Attributes
    ----------
    sets : list
        Each model's demonstrations; None where all of them are held out.
    """

    @override
    def to_table(self) -> NoReturn:
        raise InputError(
            "Pooled demonstrations have no single table. Call to_table on each of their `sets`."
        )

    @override
    def definition(self) -> dict[str, Any]:
        sets = self.input_sets
        if self.labels:
            sets = dict(zip(self.labels, sets, strict=True))
        return {"sets": sets, "weights": self.weights, "clusters": self.clusters}

    @classmethod
    @override
    def from_definition(cls, definition: Mapping[str, Any]) -> Self:
        pooled, clusters = cls(definition["sets"]), definition["clusters"]
        pooled.clusters = None if clusters is None else pooled._validate_clusters(clusters)
        pooled.cluster_labels = None
        return pooled.with_weights(definition["weights"])


class PartitionedDemonstrations(PartitionedEpisodes, Demonstrations):
    """The result of `Demonstrations.from_parts`."""

    @override
    def definition(self) -> NoReturn:
        raise InputError(
            "A saved fit holds its demonstrations, and these are read in parts. Keep `fit.theta`, "
            "`fit.cov` and `fit.summary()`, or the page that `fit.report` writes."
        )


class PopulationDemonstrations(PopulationEpisodes, Demonstrations):
    """The result of `Demonstrations.from_policy`."""


def read_demonstrations(
    table: TableLike, extra_column: str | None = None, **options: Unpack[TableOptions]
) -> tuple[Demonstrations, Floats | None]:
    """Return `Demonstrations.from_table(table, **options)`, and `extra_column` for each state."""
    return read_episodes(Demonstrations, table, extra_column, **options)


def validate_demonstrations(value: object) -> Demonstrations:
    """Return `value` if it is a `Demonstrations`, and not the arrays or the table for one."""
    if not isinstance(value, Demonstrations):
        raise InputError(
            f"demonstrations is a {type(value).__name__}. Wrap it: "
            "Demonstrations(states, actions) or Demonstrations.from_table(table)."
        )
    return value


def to_demonstrations(value: Any) -> Demonstrations:
    """Return demonstrations unchanged, and a list or a dict of them as `PooledDemonstrations`."""
    if isinstance(value, list | tuple | Mapping):
        sets = value.values() if isinstance(value, Mapping) else value
        if any(isinstance(subset, Demonstrations) for subset in sets):
            return PooledDemonstrations(value)
    return validate_demonstrations(value)


def validate_model_demonstrations(model: Model, value: object) -> Demonstrations:
    """Return `to_demonstrations(value)`, rejecting several sets unless `model` is a pool."""
    data = to_demonstrations(value)
    if isinstance(data, PooledDemonstrations) and not isinstance(model, ModelPool):
        raise InputError(
            f"demonstrations holds {len(data.sets):,} sets, but a {type(model).__name__} takes "
            "one. Put the episodes in one set, or fit Pooled([model, ...]) with a model for each."
        )
    return validate_demonstrations(model.prepare_episodes(data))


def _build_population(model: Model, expert: object) -> PopulationDemonstrations:
    """List each decision that `expert` can make, with its state-action occupancy as its weight."""
    mdp = require_finite_mdp(model, "from_policy", expert)
    policy = resolve_policy(model, mdp, expert, "policy")
    occupancy = discounted = mdp.compute_state_occupancy(policy)
    if mdp.discount < 1 and mdp.horizon is not None:
        occupancy = mdp.compute_state_occupancy(policy, 1.0)
    elif mdp.discount < 1:
        # If episodes never end, the undiscounted occupancy is infinite, so it stays discounted.
        with suppress(InputError):
            occupancy = mdp.compute_state_occupancy(policy, 1.0)
    if mdp.horizon is None:
        # First decisions are listed separately, because they give the start distribution.
        initial = mdp.start * (occupancy[0] > 0)
        occupancy, discounted = (
            np.array([initial, np.maximum(total[0] - initial, 0.0)])
            for total in (occupancy, discounted)
        )
    weights = occupancy[..., None] * policy.probabilities
    check_memory(
        100 * int(np.count_nonzero(weights)), "Listing every decision", "Simulate episodes."
    )
    steps, states, actions = np.nonzero(weights)
    factors = 1.0 if mdp.discount == 1 else discounted[steps, states] / occupancy[steps, states]
    return PopulationDemonstrations(
        *mdp.decode_decisions(states, actions),
        expert=policy.probabilities if mdp.horizon else policy.probabilities[0],
        discount_factors=factors,
        weights=weights[steps, states, actions],
        weight_type="frequency",
        first_step=steps,
    )
