"""The GPUs: which there are, whether they are sound, and who holds their memory."""
