"""From the samples of one step to the parts at fault. docs/method.md explains how."""
