"""Where runs and sessions outlast a process. `Store` is the same on every `Database`."""

from microcrew._stores.runs import AlreadyRunning, StoredRun
from microcrew._stores.store import RunInfo, RunState, Store, is_address

__all__ = ["AlreadyRunning", "RunInfo", "RunState", "Store", "StoredRun", "is_address"]
