"""The `fastirl` command. The library is imported lazily, so that `--help` does not load NumPy."""

import click

from fastirl.cli.compare import run_compare
from fastirl.cli.demo import run_demo
from fastirl.cli.fit import run_fit
from fastirl.cli.identify import run_identify
from fastirl.cli.plan import run_plan
from fastirl.cli.predict import run_predict
from fastirl.cli.report import run_report
from fastirl.cli.reproduce import run_reproduce
from fastirl.cli.scenario import run_scenario_command
from fastirl.cli.simulate import run_simulate


@click.group(
    commands=[
        run_compare,
        run_demo,
        run_fit,
        run_identify,
        run_plan,
        run_predict,
        run_report,
        run_reproduce,
        run_scenario_command,
        run_simulate,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="fastirl", prog_name="fastirl")
def main() -> None:
    """Estimate a reward function from observed decisions.

    Start with `fastirl demo`, then `fastirl fit --help`. The other commands read the file that
    `fit --save` writes.

    The exit status is 0 on success, 2 for invalid input and 1 for a failed fit.
    """
