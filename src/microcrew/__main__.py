"""`python -m microcrew`."""

from microcrew.cli import main

raise SystemExit(main())
