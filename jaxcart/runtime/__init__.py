"""The execution environment: JAX settings, devices, sharding, memory, threads and buffer sizes."""
