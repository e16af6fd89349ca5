"""Private. An ordered map over threads or processes."""
