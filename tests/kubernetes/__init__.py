"""The shipped Indexed Job on a real Kubernetes. scripts/kubernetes-check runs it."""
