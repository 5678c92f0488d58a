"""ftctl: looking at a job and steering it, through its journals and its store."""
