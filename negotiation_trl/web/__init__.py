"""What the report and the web game share: their assets, and a small server."""
