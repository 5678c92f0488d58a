"""This node's part in keeping the training state: the folders that it follows, and the snapshots in its memory."""
