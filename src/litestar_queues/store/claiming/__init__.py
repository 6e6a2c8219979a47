"""Which jobs a worker gets, and whether they may start."""
