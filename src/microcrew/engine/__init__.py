"""How a crew runs, with no I/O: all that it needs from outside is a call, which it hands to `World.perform`."""
