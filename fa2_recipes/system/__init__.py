"""The device that this process computes on, and the other processes of its job."""
