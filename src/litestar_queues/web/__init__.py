"""What the plugin serves over HTTP."""
