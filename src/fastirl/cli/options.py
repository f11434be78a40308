"""Options shared by commands. They default to None, so the library's defaults apply."""

from collections.abc import Callable
from typing import Any

import click

from fastirl.cli import parsing
from fastirl.cli.command import SectionOption
from fastirl.cli.output import validate_csv_path
from fastirl.cli.paths import INPUT_FILE, OUTPUT_FILE

type CommandFunction = Callable[..., None]
type Decorator = Callable[[CommandFunction], CommandFunction]


def declare_option(
    usage: str,
    help_text: str,
    value_type: type | click.ParamType | None = None,
    *,
    parser: Callable[..., object] | None = None,
    short_flag: str | None = None,
    default: int | None = None,
) -> Decorator:
    """Declare `--name VALUE`, the repeatable `--name VALUE ...`, or the flag `--name`.

    `parser` converts the value, or the tuple of repeated values. An absent option is None.
    """
    flag, *metavar = usage.split()

    def convert_value(_context: click.Context, _option: click.Parameter, value: object) -> object:
        if value is None or value == ():
            return None
        return value if parser is None else parser(value)

    return click.option(
        *filter(None, [flag, short_flag]),
        cls=SectionOption,
        help=help_text,
        callback=convert_value,
        default=default,
        metavar=" ".join(metavar) or None,
        type=value_type,
        multiple=metavar[1:] == ["..."],
        is_flag=None if metavar else True,
    )


def declare_choice(flag: str, choices: str, help_text: str) -> Decorator:
    """Declare an option that takes one of the `|`-separated `choices`."""
    return declare_option(f"{flag} {choices}", help_text, click.Choice(choices.split("|")))


def compose_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that is equivalent to stacking `decorators` from top to bottom."""

    def decorate_command(command: CommandFunction) -> CommandFunction:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate_command


def declare_section(heading: str, *decorators: Decorator) -> Decorator:
    """Combine options that `--help` lists under `heading`."""

    def decorate_command(command: Any) -> CommandFunction:
        compose_decorators(*decorators)(command)
        # Click collects the options in this attribute of the function.
        for option in command.__click_params__[-len(decorators) :]:
            option.section = heading
        return command

    return decorate_command


def _parse_angles(text: str) -> list[float]:
    try:
        return [*map(float, text.split(","))]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not two angles, such as 30,177.6.") from None


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
table_output_option = declare_option(
    "--output FILE",
    "Write the CSV here, not to standard output.",
    OUTPUT_FILE,
    parser=validate_csv_path,
    short_flag="-o",
)
fit_output_options = compose_decorators(
    declare_option(
        "--save FILE", "Save the fit, with its model and data, for other commands.", OUTPUT_FILE
    ),
    declare_option("--report FILE", "Write the summary and plots as one HTML page.", OUTPUT_FILE),
)
theta_option = declare_option(
    "--theta NAME=NUMBER ...", "A coefficient's value.", parser=parsing.parse_named_numbers
)
demand_option = declare_option(
    "--demand FILE", "For roads: origin, destination, trips; or a TNTP file.", INPUT_FILE
)
NETWORK_TABLES = (
    "flows",
    "turn_flows",
    "select_link_flows",
    "select_link_trips",
    "skim",
    "welfare",
)
select_option = declare_option(
    "--select LINK ...", "For the select_link tables: a link.", parser=list
)

tabular_options = declare_section(
    "A model of states and actions",
    declare_option(
        "--transitions FILE", "Table of state, action, next_state, probability.", INPUT_FILE
    ),
    declare_option(
        "--features FILE", "Table of state, optionally action and step, then features.", INPUT_FILE
    ),
    declare_option(
        "--feature NAME=EXPRESSION ...",
        "Instead: a feature computed from the state, action, step and next_state.",
        parser=parsing.parse_expressions,
    ),
    declare_option(
        "--allowed CONDITION",
        "Where an action is available, such as 'stock + order <= 8'; or the word features, for "
        "the actions that have a row in --features.",
    ),
    declare_option("--horizon N", "Number of decisions; unlimited by default.", int),
    declare_option("--terminal STATE ...", "A state that ends the episode."),
    declare_option(
        "--start STATE[=P] ...",
        "The first state, or each with its probability; by default as observed.",
        parser=parsing.parse_name_or_numbers,
    ),
    declare_option("--on-arrival COLUMN ...", "A feature that is evaluated at the next state."),
    declare_option(
        "--reference COLUMN|ACTION=W ...",
        "Reference measure on actions: a column of the features, or each action's weight.",
        parser=parsing.parse_name_or_numbers,
    ),
    declare_option("--probability COLUMN", "The transitions' probability column."),
    declare_option(
        "--to-state COLUMN ...", "The transitions' next_state column.", parser=parsing.parse_columns
    ),
)

transition_estimation_options = declare_section(
    "Estimating the transitions, if --transitions is omitted",
    declare_option(
        "--structure ACTION=KIND ...",
        "An action's transition structure: increment, reset or free (the default). "
        "COLUMN=exogenous gives a state column one Markov matrix for all actions.",
        parser=parsing.parse_structure,
    ),
    declare_option("--shared", "All increments have one distribution, and a reset adds one."),
    declare_option(
        "--by COLUMN ...",
        "State columns whose values each get their own increment distribution; '' for none. By "
        "default a test selects them.",
        parser=lambda names: [name for name in names if name],
    ),
    declare_option("--increment COLUMN", "The increment from the previous row; implies --shared."),
    declare_option("--by-step", "Estimate each step's transitions separately."),
    declare_choice(
        "--unseen", "refuse|stay", "For unobserved reachable state-action pairs; refuse by default."
    ),
    declare_option(
        "--states LABELS ...",
        "As 0..89 or a,b,c, once for each state column; by default those observed.",
        parser=parsing.parse_states,
    ),
    declare_option(
        "--actions LABELS",
        "As 0..3 or a,b,c; by default those observed.",
        parser=parsing.parse_labels,
    ),
)

network_options = declare_section(
    "A road network",
    declare_option(
        "--links FILE", "Table of link, from_node, to_node, attributes; or a TNTP file.", INPUT_FILE
    ),
    declare_option(
        "--turns FILE", "Table of from_link, to_link, attributes; by default all.", INPUT_FILE
    ),
    declare_option(
        "--nodes FILE", "Table of node, x, y, for turn angles; or a TNTP file.", INPUT_FILE
    ),
    declare_option(
        "--destinations FILE", "Table of destination, link: where trips may stop.", INPUT_FILE
    ),
    declare_option(
        "--bends FILE", "Table of link, x, y: points through which links curve.", INPUT_FILE
    ),
    declare_option("--banned FILE", "Table of from_link, to_link: prohibited turns.", INPUT_FILE),
    declare_option(
        "--link-size NAME=NUMBER ...",
        "A base coefficient of the feature link_size; by default, the plain estimate.",
        parser=parsing.parse_named_numbers,
    ),
    declare_option(
        "--scale COLUMN ...", "A link attribute of the scale, for the nested model.", parser=list
    ),
    declare_option("--zones NODE ...", "A node that trips may not pass through.", parser=list),
    declare_option("--closed LINK ...", "A link that may not be entered.", parser=list),
    declare_option(
        "--drive-on/--no-drive-on", "Whether trips may pass their destination; yes by default."
    ),
    declare_option(
        "--two-way CONDITION",
        "The links that run both ways: True, a column, or such as 'oneway == 0'.",
        parser=lambda text: {"True": True, "False": False}.get(text, text),
    ),
    declare_option(
        "--columns STANDARD=NAME ...",
        "Your name for a column of the network or the demand, such as from_node=A.",
        parser=lambda texts: parsing.parse_assignments(texts, str, "STANDARD=NAME"),
    ),
    declare_option(
        "--turn-thresholds TURN,U_TURN",
        "The degrees above which a bend is a turn, and a U-turn; 30,177.6 by default.",
        parser=_parse_angles,
    ),
    declare_option("--degrees/--no-degrees", "Whether x and y are longitude and latitude."),
    declare_option("--crs CRS", "Coordinate reference system, such as EPSG:4326; or planar."),
)

reward_options = declare_section(
    "Either kind of model",
    declare_option(
        "--use COLUMN ...", "A feature to fit; by default all of --features.", parser=list
    ),
    declare_option(
        "--offset COLUMN ...", "A feature with coefficient 1; for roads, also COLUMN=NUMBER."
    ),
    declare_option("--formula TEXT", "All features as a formula, such as 'C(action) * state'."),
    declare_option("--discount NUMBER", "Discount factor; 1 by default.", float),
    declare_option("--temperature NUMBER", "Scale of the choice noise; 1 by default.", float),
)

column_options = declare_section(
    "Columns and files",
    declare_option(
        "--state COLUMN ...",
        "The state; repeat for a multi-column state.",
        parser=parsing.parse_columns,
    ),
    declare_option(
        "--action COLUMN ...",
        "The action; repeat for a saved fit's tuple actions.",
        parser=parsing.parse_columns,
    ),
    declare_option("--step COLUMN", "The step: integers or dates. Trips need none: False."),
    declare_option(
        "--origin STEP", "The step of the first decision, if not 0.", parser=parsing.parse_label
    ),
    declare_option("--encoding NAME", "Encoding of text files; detected by default."),
    declare_choice("--decimal", ".|,", "Decimal mark, if it is ambiguous."),
)

episode_option = declare_section(
    "Columns and files", declare_option("--episode COLUMN", "The episode.")
)

demonstration_options = compose_decorators(
    episode_option,
    declare_section(
        "Columns and files",
        declare_option(
            "--weight COLUMN",
            "Episode weights; by default frequency_weight or sampling_weight. False for none.",
            parser=parsing.parse_optional_column,
        ),
        declare_choice(
            "--weight-type",
            "frequency|sampling",
            "By default as the column is named, or else frequency if all are integers.",
        ),
        declare_option(
            "--cluster COLUMN",
            "Cluster of dependent episodes; False for none.",
            parser=parsing.parse_optional_column,
        ),
        declare_option(
            "--next-state COLUMN ...",
            "The next state; False for none.",
            parser=parsing.parse_optional_columns,
        ),
        declare_option(
            "--terminated COLUMN",
            "True where an episode terminates. --model-free finds the column terminated by itself.",
            parser=parsing.parse_optional_column,
        ),
        declare_option(
            "--where CONDITION", "Use only these rows, such as 'group == 4 and month > 0'."
        ),
        declare_option(
            "--bins COLUMN=WIDTH ...",
            "Discretize a state column into bins of this width, or at edges: age=0,18,65,120.",
            parser=parsing.parse_bins,
        ),
        declare_option(
            "--covariates COLUMN ...",
            "A column that is constant in an episode or trip.",
            parser=list,
        ),
        declare_option("--wide", "One row per episode or case, with columns such as state_0."),
        declare_choice(
            "--gaps",
            "refuse|split|outages|independent",
            "For missing steps: refuse (the default) or split. For roads: how links were lost.",
        ),
    ),
    declare_section(
        "Columns of trips",
        declare_option("--trip COLUMN", "The trip."),
        declare_option(
            "--link COLUMN ...", "The link; repeat for a tuple.", parser=parsing.parse_columns
        ),
        declare_option("--node COLUMN", "The node, for routes that are given as nodes."),
        declare_option(
            "--destination COLUMN",
            "The destination; False for none.",
            parser=parsing.parse_optional_column,
        ),
        declare_option(
            "--first-link-given/--no-first-link-given",
            "Whether trips begin on their first link, as GPS traces do.",
        ),
    ),
)

model_options = compose_decorators(tabular_options, network_options, reward_options, column_options)
