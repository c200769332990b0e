"""Choose the next batch of retests from the samples so far."""
