"""Where runs, their journals and events, and sessions outlast a process."""

from microcrew.stores.sqlite import Store, StoredRun

__all__ = ["Store", "StoredRun"]
