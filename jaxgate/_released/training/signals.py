from jaxgate.devices.signals import *
