"""Run the picked branch: a file per engine, and the tracing that they share."""

from distdispatch.text import suggestion

ENGINES = ("py_function", "graph")


def checked_engine(engine: str) -> str:
    if engine not in ENGINES:
        raise ValueError(f"There is no engine {engine!r}. {suggestion(str(engine), ENGINES)}")
    return engine
