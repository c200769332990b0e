"""The command line: parse, call, print. `main.py` lists the commands, and the module that holds each."""
