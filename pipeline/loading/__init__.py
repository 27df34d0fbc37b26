"""The stream and the loaders, which walk through an order and hand out batches."""
