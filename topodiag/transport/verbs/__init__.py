"""libibverbs through ctypes: its structs, queue pairs over them, and the loop that keeps a link full."""
