"""The page at `GET /`: the worker's state, and a box to chat in."""
