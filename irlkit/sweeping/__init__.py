"""Many runs, on local cores or a cluster, in one table."""
