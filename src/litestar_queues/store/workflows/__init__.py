"""What workflows store: their journals, signals and children, and what follows when one changes."""
