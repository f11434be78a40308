"""The `fastirl simulate` command."""

import click

from fastirl.cli import options
from fastirl.cli.command import FastirlCommand
from fastirl.cli.loading import (
    TEXT_FILE_OPTIONS,
    ProvidedOptions,
    apply_demand,
    build_model,
    find_network,
    is_logit,
    is_network,
    load_demand,
    load_fit,
)
from fastirl.cli.options import declare_option
from fastirl.cli.output import rename_columns, show_elapsed_time, write_table
from fastirl.cli.paths import INPUT_FILE
from fastirl.utils.exceptions import InputError
lazy from fastirl.base.fitted_basis import FittedBasis
lazy from fastirl.base.latent_types import LatentTypes
lazy from fastirl.base.model import Model
lazy from fastirl.demonstrations import Demonstrations
lazy from fastirl.models.network.model import RoadNetwork
lazy from fastirl.models.tabular.model import Tabular
lazy from fastirl.models.tabular.traits.model import TraitTabular

_COLUMN_OPTIONS = "episode step state action"


@click.command("simulate", cls=FastirlCommand)
@click.argument("fit_path", metavar="[FIT]", type=INPUT_FILE, required=False)
@declare_option("--episodes N", "Number of episodes or trips; by default the fit's.", int)
@declare_option("--steps N", "Truncate each episode after this many decisions.", int)
@options.theta_option
@options.demand_option
@declare_option("--seed N", "Random seed; 0 by default.", click.IntRange(0), default=0)
@options.table_output_option
@options.model_options
@options.episode_option
def run_simulate(fit_path: str | None, seed: int, output: str | None, **values: object) -> None:
    """Simulate episodes or trips, as a table that `fit` reads.

    Give a saved FIT, where --theta overrides some coefficients; or a model, with --theta for each,
    and --start or --demand. Column options also name the output columns.

    \b
    Example:
      fastirl simulate bus.fit --episodes 100 --steps 120 --theta RC=5 --output more.csv
    """
    provided = ProvidedOptions(**values)
    theta, origin = provided.get("theta", {}), 0
    tabular_options, network_options = (
        f"theta episodes steps origin {_COLUMN_OPTIONS}",
        "theta episodes demand",
    )
    if fit_path is None:
        model = build_model(
            provided, extra_tabular_options=tabular_options, extra_network_options=network_options
        )
    else:
        provided.check_only(
            f"{tabular_options} {network_options} {TEXT_FILE_OPTIONS}", "to a saved fit"
        )
        fit = load_fit(fit_path).reward_fit
        model, data = fit.model.with_observed_start(fit.demonstrations), fit.demonstrations
        member = model.pool.models[0] if isinstance(model, LatentTypes) else model
        if is_logit(member):
            provided.check_only("theta episodes", "to a static choice model")
            solution = model.solve(fit.theta.to_dict() | theta)
            write_table(solution.simulate(provided.get("episodes"), seed=seed).to_table(), output)
            return
        if member.get_capability(FittedBasis):
            raise InputError(
                "A ModelFree model has no dynamics to simulate. In Python, run "
                "fastirl.Policy(fit) in your own environment."
            )
        if not is_network(member) and not isinstance(member, Tabular | TraitTabular):
            raise InputError(f"A {type(model).__name__} model is simulated in Python, not here.")
        if isinstance(provided.get("origin"), str):
            raise InputError("Simulated steps are whole numbers. Give one as --origin.")
        if not is_network(member):
            provided.check_only(tabular_options, "to this kind of fit")
            origin = data.origin
        else:
            provided.check_only(f"{network_options} {TEXT_FILE_OPTIONS}", "to this kind of fit")
        theta = fit.theta.to_dict() | theta
        if "demand" not in provided:
            provided.check_absent(TEXT_FILE_OPTIONS, "without --demand")
            if not data.is_population:
                provided.setdefault("episodes", max(round(data.sample_size[0]), 1))
    table = simulate_episodes(model, theta, provided, seed).to_table()
    if isinstance(origin := provided.get("origin", origin), int):
        table["step"] += origin
    write_table(rename_columns(table, provided.select_options(_COLUMN_OPTIONS)), output)


def simulate_episodes(
    model: Model, theta: dict[str, float], provided: ProvidedOptions, seed: int
) -> Demonstrations:
    """Return the number of episodes in `--episodes`, or else the trips of `--demand`."""
    model = prepare_simulation_model(model, theta, provided)
    episode_count = provided.get("episodes")
    if episode_count is None and "demand" not in provided:
        raise InputError("Give the number of episodes to simulate, with --episodes.")
    with show_elapsed_time("Simulating"):
        if (network := find_network(model)) is None:
            return model.solve(theta).simulate(
                provided["episodes"], seed=seed, steps=provided.get("steps")
            )
        if episode_count is not None:
            return model.solve(theta).simulate(episode_count, seed=seed)
        demand, file_options = load_demand(network, provided)
        return model.solve(theta).simulate(demand, seed=seed, **file_options)


def prepare_simulation_model[M: Model](
    model: M, theta: dict[str, float], provided: ProvidedOptions
) -> M | RoadNetwork:
    """Return `model` with any `--demand`; raise if coefficients or a start are missing."""
    if not theta:
        raise InputError(f"Give --theta NAME=NUMBER for each of {', '.join(model.names)}.")
    if not is_network(model):
        if "transitions" in provided and "start" not in provided:
            raise InputError("The model has no start: give --start STATE, or STATE=P for each.")
        return model
    if "demand" in provided:
        return apply_demand(model, provided)
    if model.demand is None:
        raise InputError(
            "The network has no demand: give --demand, a table of origin, destination, trips."
        )
    return model
