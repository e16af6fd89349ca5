"""Private. Arrow arrays as dense and ragged layouts; all knowledge of Arrow types."""
