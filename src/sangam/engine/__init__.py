"""What runs inside a worker process: the KV pool, the runner and the step loop."""
