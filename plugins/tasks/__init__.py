"""The stock tasks."""
