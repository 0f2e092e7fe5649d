"""Showing a run's progress, as plain lines or a dashboard."""
