"""What runs inside the worker process: the only code that touches CUDA."""
