"""Plots, and the HTML report that embeds them."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from urllib.parse import unquote

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from small_models import (
    assert_allclose,
    assert_input_error,
    make_corridor_arrays,
    make_one_step_episodes,
    make_one_step_model,
    simulate_corridor_episodes,
)

import fastirl
from fastirl.base.plot_specs import Curve, CurvePlot, ScatterPlot
from fastirl.report.plots import create_figure

matplotlib.use("agg")

ACTION_OFFSETS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
SPECIAL_LABELS = ['"><script>document.title="run"</script>', r"$\bad{$", "_$1 to $2 & 価格\x00"]
PLOT_KINDS = ("coefficients", "choices", "convergence", "reward", "value", "policy")


@pytest.fixture(autouse=True)
def figure_cleanup():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def corridor_fit():
    return fastirl.fit(
        fastirl.Tabular(*make_corridor_arrays(), horizon=6), simulate_corridor_episodes(60, 6)
    )


@pytest.fixture(scope="module")
def grid_fit():
    """A fit on a 3 by 4 grid whose top right cell is terminal."""
    cells = [(row, column) for row in range(3) for column in range(4)]
    successors = [
        [
            np.clip(row + row_offset, 0, 2) * 4 + np.clip(column + column_offset, 0, 3)
            for row_offset, column_offset in ACTION_OFFSETS.values()
        ]
        for row, column in cells
    ]
    model = fastirl.Tabular(
        np.array(successors),
        {"goal": np.eye(12)[3], "mud": np.eye(12)[6]},
        terminal=[3],
        discount=0.5,
        on_arrival="goal",
        start=np.eye(12)[8],
        states=cells,
        actions=list(ACTION_OFFSETS),
    )
    return fastirl.fit(model, model.solve([4, -1]).simulate(100, seed=0))


@pytest.fixture(scope="module")
def special_label_fit():
    features = np.random.default_rng(0).normal(size=(3, 3, 3))
    labels = dict.fromkeys(("names", "states", "actions"), SPECIAL_LABELS)
    model = fastirl.Tabular(
        np.tile([0, 1, 2], (3, 1)), features, discount=0.5, start=[1, 0, 0], **labels
    )
    return fastirl.fit(model, model.solve([1, 0, -1]).simulate(30, seed=0, steps=10))


def test_coefficient_plot_draws_estimates_and_intervals(corridor_fit):
    (ax,) = corridor_fit.plot(level=0.9).axes
    assert_allclose(
        [segment[:, 0] for segment in ax.collections[0].get_segments()],
        corridor_fit.conf_int(0.9).values,
    )
    assert_allclose(ax.lines[-1].get_xdata(), corridor_fit.theta.values)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(corridor_fit.theta.index)


def test_plots_annotate_unidentified_quantities():
    model = make_one_step_model([[[1, 1, 0], [0, 0, 0]], [[0, 0, 1], [0, 0, 0]]])
    fit = fastirl.fit(model, make_one_step_episodes([0, 0, 0, 1, 1], [0, 1, 1, 0, 1]))
    (ax,) = fit.plot().axes
    assert [text.get_text() for text in ax.texts] == ["not determined"] * 2
    assert ax.lines[-1].get_ydata().tolist() == [2]
    assert "not determined" in fit.plot("reward").axes[0].get_title("left")
    assert "not determined" not in fit.plot("policy").axes[0].get_title("left")


def test_choice_plot_draws_observed_and_predicted_shares(corridor_fit):
    actions = corridor_fit.demonstrations.actions
    (ax,) = corridor_fit.plot("choices", by="step").axes
    assert_allclose(ax.collections[1].get_offsets().data[:, 1], actions.mean(axis=0))
    probabilities = corridor_fit.solution.policy[
        np.arange(6), corridor_fit.demonstrations.states[:, :6], 1
    ]
    assert_allclose(ax.lines[1].get_ydata(), probabilities.mean(axis=0))

    table, (ax,) = corridor_fit.choices(), corridor_fit.plot("choices").axes
    expected = table[table["action"] == 1][["predicted", "observed"]]
    assert_allclose(ax.collections[1].get_offsets().data, expected.values)


def test_scatter_downsampling_preserves_outliers():
    x, y = np.random.default_rng(0).random((2, 100_000)) / 10
    x[7], y[7] = 1.0, 0.9
    (ax,) = create_figure(ScatterPlot("", "", "", x, y), use_pyplot=False).axes
    actual = ax.collections[0].get_offsets().tolist()
    assert [1.0, 0.9] in actual and 500 < len(actual) < 1000


def test_curve_downsampling_preserves_extrema_and_gaps():
    x, y = np.arange(100_000), np.random.default_rng(0).random(100_000)
    y[7], y[8], y[50_000:60_000] = 5.0, -5.0, np.nan
    (ax,) = create_figure(CurvePlot("", "", "", [Curve("", x, y)]), use_pyplot=False).axes
    drawn_x, drawn_y = ax.lines[0].get_data()
    np.testing.assert_array_equal(drawn_y, y[drawn_x])
    assert {0, 7, 8, 99_999} <= set(drawn_x) and np.isnan(drawn_y).any() and len(drawn_y) < 1100


def test_heatmaps_map_states_and_arrival_rewards_to_cells(grid_fit):
    goal, mud = grid_fit.theta
    expected = np.zeros((3, 4))
    expected[0, 3], expected[1, 2] = goal, mud
    assert_allclose(grid_fit.plot("reward").axes[0].images[0].get_array().data, expected)
    actual = grid_fit.plot("value", grid=(3, 4)).axes[0].images[0].get_array()
    assert_allclose(actual.filled(0), grid_fit.solution.values.reshape(3, 4))
    assert np.argwhere(actual.mask).tolist() == [[0, 3]]


def test_policy_arrows_are_action_directions_scaled_by_probability(grid_fit):
    arrows = grid_fit.plot("policy").axes[0].collections[0]
    is_in_cell = (arrows.X == 2) & (arrows.Y == 1)
    expected = grid_fit.solution.policy[6, :, None] * np.array(list(ACTION_OFFSETS.values()))
    assert_allclose(np.column_stack([arrows.V[is_in_cell], arrows.U[is_in_cell]]), expected)


def test_policy_plot_draws_curves_without_grid(corridor_fit):
    (ax,) = corridor_fit.plot("policy", step=4).axes
    assert_allclose([line.get_ydata() for line in ax.lines], corridor_fit.solution.policy[4].T)


def test_convergence_plot_starts_at_uniform_policy_loss(corridor_fit):
    gaps = corridor_fit.plot("convergence").axes[0].lines[0].get_ydata()
    assert_allclose(gaps[0], 360 * np.log(2) + corridor_fit.log_likelihood, 1e-6)


def test_discount_plot_has_likelihood_and_coefficient_panels(corridor_fit):
    _, target_ax = pyplot.subplots()
    figure = corridor_fit.plot("discount", discounts=[0.5, 0.8, 1], ax=target_ax)
    final_values = [ax.lines[0].get_ydata()[-1] for ax in figure.axes]
    assert_allclose(final_values, [corridor_fit.log_likelihood, *corridor_fit.theta], 1e-6)


def test_multi_panel_plot_rejects_axes_that_are_not_a_subplot(corridor_fit):
    figure = pyplot.figure()
    ax = figure.add_axes((0.1, 0.1, 0.8, 0.8))
    with assert_input_error("several panels", "`ax` must be a subplot"):
        corridor_fit.plot("discount", discounts=[0.5, 0.8], ax=ax)
    assert figure.axes == [ax]


def test_plot_rejects_invalid_options_before_creating_figure(corridor_fit):
    pyplot.close("all")  # other tests may have left figures open
    for patterns, options in (
        (["'coefficients'", "'policy'"], {"kind": "pie"}),
        (["takes only level", "grid"], {"grid": (1, 5)}),
        (["too few cells"], {"kind": "value", "grid": (2, 2)}),
        (["two states in one cell"], {"kind": "value", "grid": np.zeros((5, 2), int)}),
        (["last is 5"], {"kind": "policy", "step": 6}),
    ):
        with assert_input_error(*patterns):
            corridor_fit.plot(**options)
    assert not pyplot.get_fignums()


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("kind", ["coefficients", "choices", "policy", "discount"])
def test_plot_labels_are_not_parsed_as_mathtext(special_label_fit, kind):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        special_label_fit.plot(kind).savefig(svg := io.StringIO(), format="svg")
    assert r">$\bad{$<" in svg.getvalue()
    assert ">_$1 to $2" in svg.getvalue()


def test_plot_without_matplotlib_names_the_extra():
    # A lazy import is resolved once per process, so this needs a subprocess.
    script = (
        "import sys, fastirl; sys.modules['matplotlib'] = None; "
        "fastirl.fit(*fastirl.datasets.bus()).plot()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError") and "fastirl[plot]" in last_line


def test_report_explains_omitted_plot(tmp_path):
    # State 2 is unobserved, and its zero-reward self-loop has an infinite soft value.
    successors, wait = [[0, 1], [1, 1], [2, 1]], [[1, 0], [0, 0], [0, 0]]
    model = fastirl.Tabular(np.array(successors), {"wait": wait}, terminal=[1])
    fit = fastirl.fit(model, fastirl.Demonstrations([[0, 0, 1], [0, 1]], [[0, 1], [1]]))
    fit.report(tmp_path / "a.html")
    assert "No value plot. The value is infinite" in (tmp_path / "a.html").read_text("utf-8")
    with assert_input_error("too few cells"):
        fit.report(tmp_path / "b.html", grid=(1, 1))
    assert [path.name for path in tmp_path.iterdir()] == ["a.html"]


# Loads the report in an iframe and serializes properties of the rendered DOM as JSON.
INSPECTION_PAGE = """<iframe src="report.html" width="400" height="800"></iframe><script>
onload = () => { const page = frames[0].document, all = s => [...page.querySelectorAll(s)];
  document.body.textContent = encodeURIComponent(JSON.stringify({
    title: page.title, scripts: all("script").length, images: all("img").map(i => i.naturalWidth),
    sources: all("[src], [href]").map(e => (e.src || e.href).slice(0, 5)),
    cells: all("tbody tr").map(row => [...row.cells].map(cell => cell.textContent)),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth })) }
</script>"""


def test_report_renders_in_browser_without_executing_labels(special_label_fit, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("needs chromium")
    special_label_fit.report(tmp_path / "report.html", title=f"</title>{SPECIAL_LABELS[0]}")
    (tmp_path / "probe.html").write_text(INSPECTION_PAGE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync allow-file-access-from-files dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    command = [
        browser,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}/user",
    ]
    output = subprocess.run(
        [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, timeout=120, check=True
    ).stdout.decode()
    page = json.loads(unquote(re.findall(r"<body>(.*)</body>", output, re.S)[0]))

    assert (page["title"], page["scripts"]) == (f"</title>{SPECIAL_LABELS[0]}", 0)
    assert len(page["images"]) == len(PLOT_KINDS) and min(page["images"]) > 0
    assert (set(page["sources"]), page["overflow"]) == ({"data:"}, 0)
    assert [row[0] for row in page["cells"]] == [name.strip("\x00") for name in SPECIAL_LABELS]
    assert_allclose([float(row[1]) for row in page["cells"]], special_label_fit.theta.values, 1e-4)
