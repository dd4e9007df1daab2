from jaxgate.devices.hosts import *
