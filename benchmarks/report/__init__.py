"""Results as JSON, Markdown and a chart."""
