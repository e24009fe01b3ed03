"""The collector `pod_logs`."""
