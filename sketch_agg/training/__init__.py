"""DP-FedAvg on a task, with evaluation, checkpoints and metrics."""
