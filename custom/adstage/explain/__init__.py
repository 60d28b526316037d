"""Maps and shares of what carries a result."""
