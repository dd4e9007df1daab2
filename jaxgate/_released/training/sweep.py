from jaxgate.devices.sweep import *
