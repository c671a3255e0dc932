"""Performing calls on this machine, and remembering them: the journal, the trace and the store."""
