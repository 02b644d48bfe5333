"""`python -m training.cli`: the `samerun` command without an installed package."""

from training.cli import main

main()
