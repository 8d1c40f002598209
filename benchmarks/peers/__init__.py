"""The other loaders, each in one module, which imports its library only when it is opened.

All read one endless stream that is cut into epochs, so none starts its workers more than once.
"""
