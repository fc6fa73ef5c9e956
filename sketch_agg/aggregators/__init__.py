"""The TFF aggregation factories."""
