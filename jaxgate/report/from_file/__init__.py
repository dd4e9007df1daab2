"""A study made from a CSV file of scores, for `jaxgate judge`."""
