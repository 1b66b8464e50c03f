from support.backends import device  # noqa: F401
