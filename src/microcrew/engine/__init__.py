"""The graph and how it runs. Nothing here does I/O, reads a clock or draws a random number."""
