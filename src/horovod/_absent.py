from typing import NoReturn


def refuse(module: str) -> NoReturn:
    raise ImportError(f"{module} is missing: this horovod package is rondel, which is for PyTorch only.")
