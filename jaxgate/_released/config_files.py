from jaxgate.config.files import *
