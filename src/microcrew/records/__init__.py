"""Plain data: messages, calls, events, usage and errors."""
