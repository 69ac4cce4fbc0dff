"""Every use of torch's Python internals. Each says why nothing public will do, and
test/integration/test_private_api.py fails if torch changes what it relies on.
"""
