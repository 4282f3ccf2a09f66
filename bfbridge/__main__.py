"""`python -m bfbridge`."""

from bfbridge.cli import main

raise SystemExit(main())
