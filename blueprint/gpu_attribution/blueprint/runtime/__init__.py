"""What runs the product: the service, the sweep, the workers and the requeue hook."""
