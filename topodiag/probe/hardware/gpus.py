"""Moved."""

from topodiag.probe.gpus import Gpu as Gpu
from topodiag.probe.gpus import Gpus as Gpus
from topodiag.probe.gpus import count_device_files as count_device_files
from topodiag.probe.gpus import read_gpu_link as read_gpu_link
from topodiag.probe.gpus import read_gpus as read_gpus
