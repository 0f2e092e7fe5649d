"""Running programs: object code and its cache, threads, and memory."""
