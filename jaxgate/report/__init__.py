"""A study's page, tables and figures. They are made from stored records, with no JAX."""

from jaxgate.report.writing import write_report

__all__ = ["write_report"]
