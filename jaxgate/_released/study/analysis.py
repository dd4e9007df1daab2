from jaxgate.report.analysis import *
