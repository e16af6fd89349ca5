"""Private. Sources of rows, and views of them."""
