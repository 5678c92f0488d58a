"""`ftrun --wrap COMMAND`: running another tool's command, and taking over wherever it starts torchrun.

`command` runs it with `boot/` on its PYTHONPATH. There, each Python that is about to be torchrun runs `job` instead.
"""
