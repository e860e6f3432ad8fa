"""Joins the engine to the model: the requests in flight, and the step that advances them."""
