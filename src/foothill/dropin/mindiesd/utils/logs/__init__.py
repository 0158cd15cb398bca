from mindiesd.utils.logs.logging import logger

__all__ = ["logger"]
