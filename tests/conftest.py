import os

# Tests neither read nor fill the user's cache of executables. Those of the cache set their own.
os.environ["PROBGRAPH_CACHE"] = "off"
