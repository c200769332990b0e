"""Read the output of NVIDIA's nccl-tests."""
