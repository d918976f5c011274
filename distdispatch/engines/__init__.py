"""Run the picked branch: a file per engine, and the tracing that they share."""

ENGINES = ("py_function", "graph")
