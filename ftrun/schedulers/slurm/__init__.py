"""Running under Slurm: what the step says, the usual mistakes, and a rendezvous that needs no options."""
