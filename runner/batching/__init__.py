"""The engine's half of each request, and the step that advances them all. Start reading at `step.py`."""
