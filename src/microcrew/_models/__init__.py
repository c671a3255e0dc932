"""Reaching a model: providers, wire formats, transports, pacing and retries."""
