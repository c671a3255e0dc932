"""How a crew runs. Whatever has an effect or a cost is a call, which goes through `RunContext.perform`."""
