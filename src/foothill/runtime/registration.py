"""Registering with torch's dispatcher."""

import weakref
from typing import Any

import torch


def lasting_library(namespace: str, kind: str = "FRAGMENT") -> torch.library.Library:
    """torch's own are withdrawn at exit, while daemon threads and other handlers may still be calling them."""
    library = torch.library.Library(namespace, kind)
    for reference in weakref.getweakrefs(library):
        finalizer: Any = reference.__callback__
        finalizer.atexit = False
    return library
