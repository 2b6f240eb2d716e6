"""`python -m riemgame`, which is also how `torchrun` starts it."""

from riemgame.cli import main

raise SystemExit(main())
