"""The base of foothill's dispatch modes, which only code that is `never_compiled` enters."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class ThreadMode(TorchDispatchMode):
    """torch's class also sets flags that all threads share, and Dynamo compiles nothing while they are set."""

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: Any) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the guard that this turns off would import Dynamo, which takes seconds
