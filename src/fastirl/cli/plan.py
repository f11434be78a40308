"""The `fastirl plan` command."""

from dataclasses import replace

import click

from fastirl.cli import options, parsing
from fastirl.cli.command import FastirlCommand
from fastirl.cli.loading import ProvidedOptions, build_model, is_network, load_fit
from fastirl.cli.options import declare_option
from fastirl.cli.output import print_json
from fastirl.cli.paths import INPUT_FILE
from fastirl.cli.simulate import prepare_simulation_model, simulate_episodes
from fastirl.utils.exceptions import InputError
lazy from fastirl.analysis.sample_size import plan
lazy from fastirl.api.fitting import fit
lazy from fastirl.demonstrations import Demonstrations

_PILOT_EPISODE_COUNT = 10_000


@click.command("plan", cls=FastirlCommand)
@click.argument("fit_path", metavar="[FIT]", type=INPUT_FILE, required=False)
@declare_option(
    "--se [NAME=]NUMBER ...",
    "Target standard error for every coefficient, or for some.",
    parser=parsing.parse_number_or_numbers,
)
@declare_option("--excess-kl NUMBER", "Target excess KL, in nats per episode.", float)
@declare_option(
    "--confidence NUMBER",
    "Probability of reaching --excess-kl; by default, its mean is the target.",
    float,
)
@options.json_option
@options.declare_section(
    "Without a saved fit",
    options.theta_option,
    declare_option("--steps N", "Number of observed decisions per episode.", int),
    options.demand_option,
)
@options.model_options
def run_plan(fit_path: str | None, as_json: bool, **values: object) -> None:
    """Compute the sample size for a target accuracy.

    Give a saved pilot FIT; or a model, with an assumed value of each coefficient in --theta, and
    --start or --demand.

    \b
    Example:
      fastirl plan bus.fit --se RC=0.5
    """
    targets = ProvidedOptions(
        **{name: values.pop(name) for name in ("se", "excess_kl", "confidence")}
    )
    provided, note = ProvidedOptions(**values), ""
    if not targets.select_options("se excess_kl"):
        raise InputError("No target accuracy: give --se, --excess-kl or both.")
    if fit_path is not None:
        provided.check_only("", "to a saved fit")
        result = plan(load_fit(fit_path), **targets)
    else:
        model = build_model(
            provided, extra_tabular_options="theta steps", extra_network_options="theta demand"
        )
        theta = provided.get("theta", {})
        if is_network(model) or model.discount < 1 or "steps" in provided:
            # The exact variance is not available in these cases.
            data = simulate_episodes(
                model, theta, ProvidedOptions(**provided, episodes=_PILOT_EPISODE_COUNT), seed=0
            )
            note = f" It is based on {_PILOT_EPISODE_COUNT:,} simulated episodes."
        else:
            solution = prepare_simulation_model(model, theta, provided).solve(theta)
            data = Demonstrations.from_policy(model, solution)
        result = plan(fit(model, data), **targets)
        result = replace(result, more=result.episodes)
    if as_json:
        print_json({"episodes": result.episodes, "more": result.more, "goal": result.goal})
    else:
        click.echo(f"{result}{note}")
