"""Metrics, controls, statistics and reports."""
