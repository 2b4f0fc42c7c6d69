"""What people look at and talk to: the report, `play` and `Negotiator`, with their one web server."""
