"""Runs the command line interface as `python -m sendoff`."""

from sendoff.cli.main import main

main()
