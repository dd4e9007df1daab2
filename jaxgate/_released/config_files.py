from jaxgate.config.files import *
from jaxgate.config.tables import *
from jaxgate.config.validation import *
