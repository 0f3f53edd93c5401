"""Stage one: from settings to a plan, to tasks, to shards."""
