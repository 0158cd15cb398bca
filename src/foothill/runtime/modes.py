"""The base of foothill's dispatch modes, which only code that is `never_compiled` enters."""

from typing import Any

from foothill.runtime.internals import TorchDispatchMode, pop_dispatch_mode, push_dispatch_mode


class ThreadMode(TorchDispatchMode):
    """torch's class also sets flags that all threads share, and Dynamo compiles nothing while they are set."""

    def __enter__(self) -> Any:
        push_dispatch_mode(self)
        return self

    def __exit__(self, *_: Any) -> None:
        pop_dispatch_mode(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the guard that this turns off would import Dynamo, which takes seconds
