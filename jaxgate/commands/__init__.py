"""The work of each command of `jaxgate.cli`."""
