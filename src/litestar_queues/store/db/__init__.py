"""The two databases behind one interface, with the tables and how statements are written."""
