"""What history says about a cache: one run's calls, many runs' totals, and a check before a deploy."""
