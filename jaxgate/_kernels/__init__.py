"""Faster forms of the layers' arithmetic, in XLA and in C++.

The layers choose a form by asking `switch`. Nothing here knows about layers, and only `build`, which no
layer imports, uses the rest of jaxgate.
"""
