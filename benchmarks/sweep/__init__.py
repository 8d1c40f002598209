"""Every source, operation, transform and batchify function, beside the plain code for its work."""
