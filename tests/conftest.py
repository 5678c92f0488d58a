pytest_plugins = ["support.etcd", "support.fake_gpus", "support.jobs", "support.slurm", "support.standbys"]
