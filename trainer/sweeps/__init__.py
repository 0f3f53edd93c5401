"""Many runs on shared caches: from a sweep file to jobs, and from jobs to a table."""
