import os
import signal

# Tests neither read nor fill the user's cache of executables. Those of the cache set their own.
os.environ["PROBGRAPH_CACHE"] = "off"
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
