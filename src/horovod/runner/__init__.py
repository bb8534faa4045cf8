from rondel.launch.function import run

__all__ = ["run"]
