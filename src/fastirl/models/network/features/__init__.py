"""The features of a formula over link, turn and trip columns."""
