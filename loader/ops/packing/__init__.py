"""`pack`: its documents, and the two ways to fill rows with them."""
