"""Functions that a model can call: their schemas, and the checking of their arguments."""
