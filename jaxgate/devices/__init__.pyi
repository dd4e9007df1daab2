from .runtime import cache_compilations as cache_compilations
from .runtime import keep_freed_memory as keep_freed_memory
