"""Statistics, ridge regression, devices and reporting, for every layer above."""
