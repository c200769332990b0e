"""What a host says of itself: sysfs, NVML and NCCL's log."""
