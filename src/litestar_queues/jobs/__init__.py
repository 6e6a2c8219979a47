"""What a job is: its states, options and records. No I/O."""
