"""Reading a network's tables, graphs and coordinates."""
