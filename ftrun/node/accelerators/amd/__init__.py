"""AMD GPUs under ROCm, through sysfs."""
