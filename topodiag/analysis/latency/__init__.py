"""Latency: from the times of small messages to findings, through the model of `diagnosis`."""
