from jaxgate.report.plots import *
