"""The live runner beside Livepeer's own SDK. Run it as `python -m dev.checks.livepeer PYTHON`."""
