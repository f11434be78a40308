"""The paragraphs that a road network adds to the summary of a fit."""

from fastirl.models.network.spec import NetworkSpec


def format_endpoint_note(spec: NetworkSpec, *, first_link_given: bool) -> str:
    """Return how origins and destinations are defined, on which the log-likelihood depends."""
    state_graph = spec.state_graph
    origin = "a node, where the trip chooses its first link"
    if first_link_given or state_graph.tables.nodes is None:
        origin = "the trip's first link, which is given and not chosen"
    destination = {
        "node": "a node, reached by any link into it",
        "link": "a link",
        "destination": "a set of links, as listed in the table of destinations",
    }[state_graph.destinations[1]]
    return f"An origin is {origin}. A destination is {destination}."
