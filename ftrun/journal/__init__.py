"""What happened and why, as an agent writes it down. `ftrun.ctl.events` reads it back."""
