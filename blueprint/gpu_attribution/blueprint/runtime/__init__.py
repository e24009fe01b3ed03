"""The long-running parts and their shared entry point: the service, the sweep, the workers and the requeue hook."""
