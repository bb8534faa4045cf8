from typing import NoReturn


def refuse(module: str) -> NoReturn:
    raise ImportError(f"{module} is not available: this horovod package is rondel, which is for PyTorch only.")
