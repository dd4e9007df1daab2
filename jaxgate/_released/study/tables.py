from jaxgate.report.tables import *
