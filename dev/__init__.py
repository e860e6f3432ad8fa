"""Scripts for people who work on the project. Run each as `python -m dev.NAME`."""
