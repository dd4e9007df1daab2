"""Faster forms of the layers' arithmetic, in XLA and in C++."""
