"""From a MODEL argument to a model that is ready to run."""
