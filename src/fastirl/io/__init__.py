"""Reading one table from a file or a data frame. These modules load Arrow."""
