"""An inference server for FP8 and NVFP4 mixture-of-experts models.

The public interfaces are the command line, the HTTP routes and the gRPC services, whose stubs are in
`moeserve.v1`. Every other module in this package is internal.
"""

__version__ = "0.1.0"
