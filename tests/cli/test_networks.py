"""The commands on road networks."""

import math
from pathlib import Path

import pytest
from commands import (
    capture_input_error,
    capture_json,
    capture_stdout,
    capture_table,
    run_command,
    write_lines,
)
from locations import EXTERNAL_DATA_DIRECTORY
from pytest import approx

import fastirl

BORLANGE_DIRECTORY = EXTERNAL_DATA_DIRECTORY / "borlange"
NETWORK_ARGUMENTS = "--links links.csv --use length"


@pytest.fixture(autouse=True)
def network_files(input_directory):
    """Write two parallel links; three of four trips take the one that is shorter by 1."""
    write_lines("links.csv", "link,from_node,to_node,length,toll short,A,B,1,0 long,A,B,2,1")
    write_lines("trips.csv", "trip,step,link 1,0,short 2,0,short 3,0,short 4,0,long")
    write_lines("demand.csv", "origin,destination,trips A,B,1000")


def test_fit_matches_shorter_link_share():
    assert capture_json(f"fit trips.csv {NETWORK_ARGUMENTS}")["theta"] == {
        "length": approx(-math.log(3))
    }
    for offset, coefficient in (("toll", 1), ("toll=-0.5", -0.5)):
        actual = capture_json(f"fit trips.csv {NETWORK_ARGUMENTS} --offset {offset}")
        assert actual["theta"] == {"length": approx(-math.log(3) - coefficient)}


def test_predict_returns_flows_and_route_probabilities():
    capture_stdout(f"fit trips.csv {NETWORK_ARGUMENTS} --errors hessian --save a.fit")
    assert capture_table("predict a.fit").set_index("link")["flow"].to_dict() == approx(
        {"short": 3, "long": 1}
    )
    flows = capture_table("predict a.fit --demand demand.csv").set_index("link")
    assert flows.loc["short", ["flow", "se"]].tolist() == approx([750, 216.5], rel=1e-3)
    routes = capture_table("predict a.fit --table routes")
    assert routes["probability"].tolist() == approx([0.75, 0.75, 0.75, 0.25])


def test_simulate_output_round_trips_through_fit():
    capture_stdout(f"simulate {NETWORK_ARGUMENTS} --theta length=-1 --demand demand.csv -o s.csv")
    assert capture_json(f"fit s.csv {NETWORK_ARGUMENTS} --save a.fit")["theta"] == {
        "length": approx(-1, abs=0.25)
    }
    assert capture_table("simulate a.fit --episodes 7")["trip"].nunique() == 7
    assert "--steps does not apply" in capture_input_error("simulate a.fit --steps 3")
    assert "--demand" in capture_input_error(
        f"simulate {NETWORK_ARGUMENTS} --theta length=-1 --episodes 3"
    )


def test_formula_with_covariates_fits_and_predicts():
    rows = ["short,0"] * 3 + ["long,0", "short,1", "long,1"]
    write_lines("trips.csv", "trip,link,woman " + " ".join(f"{i},{r}" for i, r in enumerate(rows)))
    write_lines("demand.csv", "origin,destination,woman,trips A,B,0,100 A,B,1,100")
    command = "fit trips.csv --links links.csv --formula 'length + length:woman' --save a.fit"
    assert "covariate" in capture_input_error(command)
    assert capture_json(f"{command} --covariates woman")["theta"] == {
        "length": approx(-math.log(3)),
        "length:woman": approx(math.log(3)),
    }
    assert capture_table("predict a.fit --demand demand.csv")["flow"].tolist() == approx([125, 75])


def test_link_size_scale_and_discount_reach_the_model():
    links = "1,A,B,1,0 2,B,C,1,1 3,B,C,2,3 4,A,C,2.5,0 5,A,B,1.5,1 6,A,C,3,0 7,B,C,1.2,0"
    write_lines("links.csv", f"link,from_node,to_node,length,width {links}")
    write_lines("demand.csv", "origin,destination,trips A,C,3000 B,C,1000")
    model = (
        f"{NETWORK_ARGUMENTS} --use link_size --link-size length=-2 --scale width --discount 0.9"
    )
    theta = "--theta length=-1 --theta link_size=-1 --theta scale:width=0.5"
    capture_stdout(f"simulate {model} {theta} --demand demand.csv -o s.csv")
    actual = capture_json(f"fit s.csv {model} --save a.fit")["theta"]
    assert actual == approx({"length": -1, "link_size": -1, "scale:width": 0.5}, abs=0.35)
    network = fastirl.load("a.fit").model
    assert (network.link_size, network.discount) == ({"length": -2}, 0.9)


def test_identify_and_plan_run_without_trips():
    assert capture_json(f"identify {NETWORK_ARGUMENTS} --use toll")["rank"] == 1
    actual = capture_json(f"plan {NETWORK_ARGUMENTS} --theta length=0 --demand demand.csv --se 0.1")
    assert actual["episodes"] == approx(400, rel=0.01)


def test_compare_reports_kl_only_for_same_network():
    write_lines("even.csv", "trip,step,link 1,0,short 2,0,long")
    capture_stdout(f"fit trips.csv {NETWORK_ARGUMENTS} --save a.fit")
    capture_stdout(f"fit even.csv {NETWORK_ARGUMENTS} --use toll --save b.fit")
    actual = capture_json("compare a.fit b.fit")["b.fit"]
    assert actual["kl"] == approx(0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    capture_stdout(f"fit trips.csv {NETWORK_ARGUMENTS} --offset toll --save c.fit")
    assert "has no distance" in run_command("compare a.fit c.fit").stderr


def test_fit_reads_tntp_files_and_node_trips():
    Path("net.tntp").write_text(
        "<NUMBER OF LINKS> 3\n<END OF METADATA>\n"
        + "".join(
            f"{tail} {head} 9 1 1 0.15 4 0 0 1 ;\n" for tail, head in ((1, 2), (1, 3), (3, 2))
        )
    )
    Path("od.tntp").write_text("<END OF METADATA>\nOrigin 1\n2 : 30.0;\n")
    write_lines("trips.csv", "trip,step,node a,0,1 a,1,2 b,0,1 b,1,2 c,0,1 c,1,3 c,2,2")
    actual = capture_json("fit trips.csv --links net.tntp --use length --save a.fit")
    assert actual["theta"] == {"length": approx(-math.log(2))}
    assert capture_table("predict a.fit --demand od.tntp")["flow"].tolist() == approx([20, 10, 10])


def test_fit_on_town_files_matches_demo():
    capture_stdout("demo town --copy town")
    feature_options = " ".join(f"--use {name}" for name in fastirl.datasets.TOWN_THETA)
    actual = capture_json(
        f"fit town/trips.csv --links town/links.csv --nodes town/nodes.csv {feature_options}"
    )
    assert actual["theta"] == approx(capture_json("demo town")["theta"])


@pytest.mark.skipif(
    not BORLANGE_DIRECTORY.is_dir(), reason="needs the Borlänge data, which is not shipped"
)
def test_fit_matches_published_borlange_estimates(monkeypatch):
    monkeypatch.chdir(BORLANGE_DIRECTORY)
    theta = {
        "travel_time": -2.4941,
        "left_turn": -0.9331,
        "link_constant": -0.4111,
        "u_turn": -4.4588,
    }
    feature_options = " ".join(f"--use {name}" for name in theta)
    actual = capture_json(
        f"fit trips.csv --links links.csv --turns turns.csv --destinations destinations.csv "
        f"{feature_options}"
    )
    assert actual["theta"] == approx(theta, abs=1e-4)
    assert actual["log_likelihood"] == approx(-6302.929, abs=1e-3)


def test_fit_reads_two_way_rows_and_matcher_output_under_other_names():
    write_lines("roads.csv", "ID,A,B,length,oneway 1,a,b,1,0 2,b,c,1,1 3,a,c,3,1 4,c,d,1,0")
    write_lines("points.csv", "N,x,y a,0.1,0 b,0.2,0 c,0.2,0.1 d,0.3,0.1")
    write_lines("matched.csv", "trip,node,age 1,a,9 1,b,9 1,b,9 1,c,9 2,a,7 2,c,7 2,c,7")
    actual = capture_json(
        "fit matched.csv --links roads.csv --nodes points.csv --use length --offset u_turn=-50 "
        "--two-way 'oneway == 0' --degrees --turn-thresholds 20,170 --covariates age --step False "
        "--columns link=ID --columns from_node=A --columns to_node=B --columns node=N"
    )
    assert actual["log_likelihood"] == approx(2 * math.log(0.5))


def test_predict_writes_the_tables_of_planners():
    capture_stdout(f"fit trips.csv {NETWORK_ARGUMENTS} --errors hessian --save a.fit")
    skim = capture_table("predict a.fit --table skim --attribute toll")
    assert skim.loc[0, ["estimate", "se"]].tolist() == approx([0.25, 0.2165], rel=1e-3)
    command = "predict a.fit --table select_link_trips --demand demand.csv"
    assert capture_table(f"{command} --select long")["estimate"].tolist() == approx([250])
    assert "needs --select" in capture_input_error(command)
    assert "--select does not apply" in capture_input_error("predict a.fit --select long")


def test_scenario_takes_a_fit_or_borrowed_coefficients():
    capture_stdout(f"fit trips.csv {NETWORK_ARGUMENTS} --save a.fit")
    change = "--demand demand.csv --add fee:short=2 --table flows"
    fitted = capture_table(f"scenario a.fit {change} --theta 'fee=length / 2'")
    borrowed = capture_table(
        f"scenario {NETWORK_ARGUMENTS} {change} --theta length=-1 --theta fee=-0.5"
    )
    assert fitted["after"].tolist() == approx([500, 500]) == borrowed["after"].tolist()
    assert "leaves 4 trips" in capture_stdout("scenario a.fit --close short --close long")
    assert "--demand and --theta" in capture_input_error(f"scenario {NETWORK_ARGUMENTS}")


def test_gaps_option_estimates_the_loss_probability():
    write_lines("line.csv", "link,from_node,to_node,length a,A,B,1 b,B,C,1 B,B,C,2 c,C,D,1")
    write_lines("gaps.csv", "trip,link 1,a 1,b 1,c 2,a 2,B 2,c 3,a 3,c 4,a 4,b 4,c")
    command = "fit gaps.csv --links line.csv --use length"
    assert "--gaps outages" in capture_input_error(command)
    assert capture_json(f"{command} --gaps independent")["theta"] == approx(
        {"length": -math.log(2), "gap:lost": -math.log(3)}, rel=1e-5
    )
