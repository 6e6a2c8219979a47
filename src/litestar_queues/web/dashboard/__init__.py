"""The dashboard: pages that the server renders, and forms that call the service."""
