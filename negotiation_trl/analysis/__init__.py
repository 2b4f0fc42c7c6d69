"""What is measured on finished episodes: metrics, their intervals, and the audit."""
