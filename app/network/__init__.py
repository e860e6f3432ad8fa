"""Registration with a Livepeer orchestrator as a live runner."""
