"""What tasks are: their options, their signatures, and how their arguments are encoded."""
