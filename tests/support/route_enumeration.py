"""A network with parallel links and one cycle, whose routes can be listed."""

import pandas as pd

from fastirl import RoadNetwork

LINKS = pd.DataFrame(
    [
        ("oa", "o", "a", 1.0, 0.2, 1),
        ("ab", "a", "b", 1.0, 0.5, 2),
        ("AB", "a", "b", 1.3, 0.0, 3),
        ("ac", "a", "c", 2.2, 0.3, 4),
        ("bc", "b", "c", 1.4, 0.1, 5),
        ("cb", "c", "b", 1.9, 0.9, 6),
        ("bd", "b", "d", 2.1, 0.4, 7),
        ("cd", "c", "d", 0.8, 0.7, 8),
        ("de", "d", "e", 1.0, 0.0, 9),
    ],
    columns=["link", "from_node", "to_node", "cost", "slope", "km"],
)
VARIANTS = {
    "node states": ({"features": ["cost", "slope"]}, [-1.1, 0.3]),
    "link states": ({"features": ["cost", "u_turn"]}, [-1.1, -0.4]),
    "absorbing": ({"features": ["cost", "slope"], "drive_on": False}, [-1.1, 0.3]),
    "everything": (
        {
            "formula": "cost + slope:age + link_size",
            "link_size": {"cost": -1.0},
            "scale": ["slope"],
            "discount": 0.97,
        },
        {"cost": -1.2, "slope:age": -0.2, "link_size": -0.5, "scale:slope": -0.3},
    ),
}


def build_variant(name, **options):
    """Return a network on `LINKS`, and its coefficients by name."""
    arguments, theta = VARIANTS[name]
    theta = (
        theta if isinstance(theta, dict) else dict(zip(arguments["features"], theta, strict=True))
    )
    return RoadNetwork(LINKS, **arguments | options), theta


def list_routes(origin, destination, *, drive_on=True, max_length=19):
    """Return every route of up to `max_length` links. Link labels spell their nodes."""
    routes, pending = [], [[link] for link in LINKS["link"] if link.lower()[0] == origin]
    for route in pending:
        node = route[-1].lower()[1]
        if node == destination:
            routes.append(route)
        if len(route) < max_length and (drive_on or node != destination):
            pending += [[*route, link] for link in LINKS["link"] if link.lower()[0] == node]
    return routes
