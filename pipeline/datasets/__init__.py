"""The datasets that users construct: random access to windows."""
