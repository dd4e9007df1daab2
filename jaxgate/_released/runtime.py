from jaxgate.devices.runtime import *
