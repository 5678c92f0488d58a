pytest_plugins = ["support.etcd"]
