"""Workflows as users declare them. ``worker.workflows`` runs them, and ``store.workflows`` keeps them."""
