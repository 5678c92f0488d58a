"""The keeper: a process that runs torch's own TCPStore server, so that the agent need not import torch."""
