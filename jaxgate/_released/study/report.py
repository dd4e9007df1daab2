from jaxgate.report.writing import *
