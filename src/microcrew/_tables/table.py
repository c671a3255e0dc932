"""`Table`: every row of a run over a table, with its output or its error."""


class Table:
    """The rows of a run."""
