from jaxgate.devices.mesh import *
