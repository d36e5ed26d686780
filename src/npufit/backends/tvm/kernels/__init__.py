"""Convolutions and products as C++ that TVM's library calls, in floats and in int8."""
