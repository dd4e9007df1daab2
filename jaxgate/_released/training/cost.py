from jaxgate.models.cost import *
