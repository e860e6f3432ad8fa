"""What people and programs touch: the HTTP server, the command line and the profiler."""
