"""A brute-force CART that shares no code with the kernels.

Floating-point upper bounds exclude most split candidates, and exact arithmetic evaluates the rest.
"""
