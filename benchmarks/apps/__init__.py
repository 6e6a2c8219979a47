"""One small web app, without the plugin and with it."""
