"""Saving on a script's behalf: one engine, and an adapter for each kind of script.

The engine decides when to take a snapshot (`schedule`), copies tensors into the agent's memory (`image`), and checks
what comes back (`digests`, `retrace`). The Checkpointer drives it for a script that asks. Under --autosave, a `session`
drives it for `trainer`, `lightning` or `loops`.
"""
