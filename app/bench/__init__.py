"""The load profiler: `llm-runner bench` and `llm-runner calibrate`. docs/profiler.md is its manual."""
