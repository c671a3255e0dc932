"""The kinds of node besides `Agent` and `Crew`, a file for each."""
