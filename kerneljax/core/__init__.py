"""Modules, parameters, input checks and failure reports: what every method shares."""
