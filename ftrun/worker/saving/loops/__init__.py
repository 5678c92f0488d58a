"""--autosave for a script's own loop.

The hook finds the loops that train, and marks them. `naming` says what the script's state is, `outputs` looks after the
files that it writes, and `entering` takes snapshots at the loops' heads and leads a restarted script back to one.
"""
